/* Rust's standard library needs this DLL, and so safetensors does. Wine 8 lacks it. */
#include <windows.h>

BOOLEAN WINAPI SystemFunction036(void *bytes, ULONG size); /* RtlGenRandom */

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T size) {
    return SystemFunction036(bytes, (ULONG)size);
}
