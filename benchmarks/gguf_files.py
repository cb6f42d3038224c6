"""Writes GGUF files."""


def write_gguf(path, architecture, tensors, **settings):
    """`tensors` has pairs of a name and (an array, its GGML type or None for the array's own)."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    for name, (data, kind) in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
