"""Drives whichever comfy_aimdo is imported through seeded operations, and prints what it shows."""

import json
import random
import sys

MIB = 1 << 20
PAGE = 32 * MIB
PAGES = 6


class Subject:
    def __init__(self, model_vbar, device, draw, writable):
        self.module, self.draw, self.pageouts = model_vbar, draw, []
        callback = (lambda offset, size: self.pageouts.append([offset, size])) if writable else None
        self.vbar = model_vbar.ModelVBAR(PAGES * PAGE - 999, device, pageout_callback=callback)
        self.spans = [self.vbar.alloc(draw.randrange(1, 45 * MIB)) for _ in range(4)]
        self.signatures = {}

    def fault(self):
        span = self.draw.choice(self.spans)
        signature = self.module.vbar_fault(span)
        intact = self.module.vbar_signature_compare(signature, self.signatures.get(span))
        if signature is not None:
            self.signatures[span] = signature
            if self.draw.random() < 0.8:
                self.module.vbar_unpin(span)
        return [span[1] - self.vbar.base_addr, signature is None, bool(intact)]

    def step(self):
        vbar, size = self.vbar, self.draw.randrange(PAGES * PAGE)
        operations = {
            "fault": (10, self.fault),
            "unpin": (4, lambda: self.module.vbar_unpin(self.draw.choice(self.spans))),
            "prioritize": (3, vbar.prioritize),
            "deprioritize": (1, vbar.deprioritize),
            "set_watermark": (1, lambda: vbar.set_watermark(size)),
            "set_watermark_limit": (1, lambda: vbar.set_watermark_limit(size)),
            "reset_limits": (1, self.module.vbars_reset_watermark_limits),
            "free_memory": (2, lambda: vbar.free_memory(size // 2)),
        }
        (name,) = self.draw.choices(list(operations), [weight for weight, _ in operations.values()])
        return [name, size, operations[name][1]()]

    def look(self):
        vbar, calls = self.vbar, list(self.pageouts)
        self.pageouts.clear()
        return [vbar.get_watermark(), vbar.loaded_size(), list(vbar.get_residency()), calls]


def main(whose, *seeds):
    if whose == "ours":
        import aimdo_comfyui

        aimdo_comfyui.install()
    from comfy_aimdo import control

    assert control.init()
    import torch
    from comfy_aimdo import model_vbar

    if torch.cuda.is_available():
        torch.ones(1, device="cuda")
    assert control.init_device(0)
    trace = []
    for seed in seeds:
        draw = random.Random(seed)
        subjects = [Subject(model_vbar, 0, draw, writable) for writable in (False, False, True)]
        for _ in range(200):
            index = draw.randrange(len(subjects))
            trace.append([seed, index, subjects[index].step(), [each.look() for each in subjects]])
        for subject in subjects:
            subject.vbar.close()
    print(json.dumps({"ours": "aimdo_comfyui" in control.__file__, "trace": trace}))


if __name__ == "__main__":
    main(*sys.argv[1:])
