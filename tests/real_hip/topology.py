"""What sysfs shows of one CPU, and of one discrete card with a large BAR."""

# As in native/stand_in.h.
GPU_ID, RENDER_MINOR = 4242, 128
FIRST_SIMD = 0x8000_1000
# gfx1201. aimdo's workaround for its lost writes is on, though the stand-in loses none.
TARGET_VERSION = 120001
# Those of an RDNA card, with shared virtual memory.
CAPABILITIES = 0x2822_A280

NODE = {"mem_banks_count": 1, "io_links_count": 1, "p2p_links_count": 0}
CPU = NODE | {"caches_count": 0, "cpu_cores_count": 2, "simd_count": 0}
GPU = NODE | {
    "caches_count": 2,  # HIP 7.2 does not start without them
    "cpu_cores_count": 0,
    "simd_count": 16,
    "simd_id_base": FIRST_SIMD,
    "max_waves_per_simd": 16,
    "lds_size_in_kb": 64,
    "wave_front_size": 32,
    "array_count": 2,
    "simd_arrays_per_engine": 2,
    "cu_per_simd_array": 4,
    "simd_per_cu": 2,
    "num_xcc": 1,
    "max_slots_scratch_cu": 32,
    "gfx_target_version": TARGET_VERSION,
    "vendor_id": 0x1002,
    "device_id": 0x7550,
    "location_id": 0x300,
    "drm_render_minor": RENDER_MINOR,
    "num_sdma_engines": 2,
    "num_sdma_queues_per_engine": 6,
    "num_cp_queues": 8,
    "max_engine_clk_fcompute": 2400,
    "fw_version": 2140,
    "sdma_fw_version": 24,
    "capability": CAPABILITIES,
    "unique_id": 77,
}
PCIE = {"type": 2, "weight": 20, "min_bandwidth": 312, "max_bandwidth": 32000, "flags": 1}
CACHE = {"processor_id_low": FIRST_SIMD, "cache_line_size": 128, "type": 9}


def write_topology(folder, vram_bytes):
    tables = {
        "system_properties": {"platform_oem": 0},
        "nodes/0/properties": CPU,
        "nodes/0/mem_banks/0/properties": {"heap_type": 0, "size_in_bytes": 16 << 30},
        "nodes/0/io_links/0/properties": PCIE | {"node_from": 0, "node_to": 1},
        "nodes/1/properties": GPU,
        "nodes/1/mem_banks/0/properties": {"heap_type": 1, "size_in_bytes": vram_bytes},
        "nodes/1/io_links/0/properties": PCIE | {"node_from": 1, "node_to": 0},
        "nodes/1/caches/0/properties": CACHE | {"level": 1, "size": 32},
        "nodes/1/caches/1/properties": CACHE | {"level": 2, "size": 4096},
    }
    texts = {"generation_id": "1\n", "nodes/0/gpu_id": "0\n", "nodes/1/gpu_id": f"{GPU_ID}\n"}
    for name, table in tables.items():
        texts[name] = "".join(f"{key} {value}\n" for key, value in table.items())
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
