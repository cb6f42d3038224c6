"""All that depends on how torch works inside. Importing this folder's modules imports torch."""
