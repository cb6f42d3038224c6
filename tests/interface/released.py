"""The public surface of every release so far. Add to it with each release, and change nothing.

A member that can be called is written with its arguments, and any other as a bare name.
"""

AIMDO = """
    __version__
    backend()
    configure(*, vram_limit=..., headroom=..., pinned_limit=...)
    offload(target, device=None, *, checkpoint=None, compress=False)
    report(path)
    restore(target)
    stats(target=None)
    AimdoError
    VBAR(size, device=None)
"""
VBAR = """
    fault(offset, size)
    unpin(offset, size)
    pinned(offset, size)
    tensor(offset, size)
    prioritize()
    deprioritize()
    close()
    __enter__()
    __exit__
    size
    device
    address
    page_size
    watermark
    resident_bytes
"""
BACKEND = {"name": str, "version": str}
STATS = {
    "weight_bytes": int,
    "resident_bytes": int,
    "saved_bytes": int,
    "vram_bytes": int,
    "pinned_host_bytes": int,
    "uploaded_bytes": int,
    "evicted_bytes": int,
    "stall_seconds": float,
    "kept_bytes": int,
    "kept_names": tuple,
    "verdict": str | None,
    "lacking_bytes": int,
}
# What else catches each, besides AimdoError.
ERRORS = {
    "ArgumentTypeError": [ValueError, TypeError],
    "BackendError": [RuntimeError],
    "CaptureError": [RuntimeError],
    "CheckpointError": [OSError, ValueError],
    "DriverError": [RuntimeError],
    "ExhaustedError": [MemoryError],
    "ReportError": [OSError],
    "UsageError": [ValueError],
}

# ---- The command line ----

FLAGS = {"": ["--version"], "demo": ["--report FILE"], "doctor": ["--json"]}
# A list stands for one that is not empty, all of whose items are like the one shown.
DOCTOR = {
    "ok": bool,
    "problems": list,
    "warnings": list,
    "versions": {"aimdo": str, "python": str, "torch": str | None, "system": str},
    "environment": dict,
    "vendor": str | None,
    "vendor_reason": str,
    "plugins": [{"name": str, "version": str | None, "status": str, "reason": str}],
    "runtime": str | None,
    "runtime_path": str | None,
    "devices": [
        {
            "index": int,
            "name": str,
            "total_bytes": int,
            "free_bytes": int,
            "integrated": bool,
            "architecture": str | None,
            "generation": str | None,
            "budget_sources": [str],
            "headroom_bytes": int,
            "settle_ms": float,
            "bus_bytes_per_second": float | None,
            "checks": [{"name": str, "ok": bool, "detail": str, "remedy": str | None}],
        }
    ],
}
DOCTOR_CHECKS = {"eviction", "writes", "hooks", "streaming"}

# ---- ComfyUI ----

AIMDO_COMFYUI = "install()"
COMFY_AIMDO = {
    "_version": """
        __version__
        version
        __version_tuple__
        version_tuple
        __commit_id__
        commit_id
    """,
    "control": """
        lib
        devctxs
        init(implementation=None, simple_vram_headroom=None, nvml_pressure=False)
        detect_vendor()
        init_devices(device_ids)
        init_device(device_id, extra_vram_headroom=0)
        deinit()
        get_devctx(device_id)
        set_simple_vram_headroom(headroom)
        get_simple_vram_headroom()
        get_total_vram_usage()
        analyze()
        record(stream, assert_graph_breaks=False)
        set_log_none()
        set_log_critical()
        set_log_error()
        set_log_warning()
        set_log_info()
        set_log_debug()
        set_log_verbose()
        set_log_vverbose()
    """,
    "host_buffer": """
        lib
        HostBuffer(size, prewarm=0, max_grow_size=0, mark_cold=True)
        read_file_to_device(file_obj, file_offset, size, stream, device_ptr, device, mark_cold=True)
        write_device_to_file(file_obj, file_offset, size, stream, device_ptr, device)
        write_host_to_file(file_obj, file_offset, size, host_ptr)
        cleanup_file_reader()
    """,
    "malloc_graph": """
        MallocGraph
        record(stream, assert_graph_breaks=False)
    """,
    "model_mmap": """
        lib
        ModelMMAP(filepath)
    """,
    "model_vbar": """
        lib
        PageoutCallback
        ModelVBAR(size, device, pageout_callback=None)
        vbar_fault(alloc)
        vbar_unpin(alloc)
        vbar_signature_compare(a, b)
        vbars_reset_watermark_limits()
        vbars_analyze(device=None)
    """,
    "storage": "fast_disk(path)",
    "torch": """
        get_tensor_from_raw_ptr(ptr, size, device)
        aimdo_to_tensor(alloc, device)
        hostbuf_to_tensor(hostbuf)
        get_torch_allocator()
        CUDAPluggableAllocator()
    """,
    "vram_buffer": """
        lib
        VRAMBuffer(max_size, device)
    """,
}
# Add-ons use the underscored names too.
COMFY_AIMDO_OBJECTS = {
    "lib": """
        _name
        vbars_reset_watermark_limits
        vbar_get_residency
    """,
    "HostBuffer": """
        size
        prewarm
        get_raw_address()
        extend(size, reallocate=False, register=True)
        register(offset, size)
        unregister(offset)
        truncate(size, do_unregister=True)
        read_file_slice(file_obj, file_offset, size, offset=0, stream=0, device_ptr=0, device=-1)
    """,
    "MallocGraph": """
        peak_used
        virtual_bytes
        physical_bytes
        rogue_count
        push(name=None)
        pop()
        iterate(name=None)
        pause(sync=False)
        resume(sync=False)
        use_stream(stream)
        abort()
    """,
    "ModelMMAP": """
        state
        get()
        get_file_handle()
        bounce()
    """,
    "ModelVBAR": """
        device
        max_size
        offset
        base_addr
        _ptr
        _devctx
        alloc(num_bytes)
        fault(alloc, size)
        unpin(alloc, size)
        prioritize(malloc_async_clamp=None)
        deprioritize()
        set_watermark(size_bytes)
        set_watermark_limit(size_bytes)
        free_memory(size_bytes)
        get_nr_pages()
        loaded_size()
        get_watermark()
        get_residency()
        close()
    """,
    "VRAMBuffer": """
        device
        max_size
        base_addr
        get(size, offset=0)
        size()
    """,
}
