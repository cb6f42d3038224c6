"""Sets each case beside the plain model, the floor and its peers, and checks its bounds."""

import textwrap

from benchmarks.cases import KNOWN_TO_FAIL


def verdict(label, value, most):
    print(f"  {'met   ' if value <= most else 'MISSED'} {label}: {value:.4g} (at most {most})")
    return value <= most


def _crossing_in_training(plain, card_gb):
    """To the card, in a step. From one batch's peak to the next, all that is read must come, but
    for what the peak left room for. Weights are read twice."""
    weights_gb, batches = plain["model_gb"], plain["batches"]
    read_gb = [weights_gb + plain["gradients_gb"] * (batch > 0) for batch in range(batches)]
    read_gb[-1] += plain["state_gb"]
    once = sum(max(0, size + plain["batch_gb"] - card_gb) for size in read_gb)
    return once + batches * max(0, weights_gb - card_gb)


def _floor(own, plain, best_bus):
    """Nothing beats the resident model, nor moves what cannot fit faster than the bus or disk."""
    if "nowhere_gb" in own:
        reading = own["nowhere_gb"] / own["disk_gb_per_second"]
        return {"floor_seconds": max(plain["seconds"], reading)}
    if "gradients_gb" in plain:
        crossing_gb = _crossing_in_training(plain, own["free_gb"])
        seconds = max(plain["seconds"], crossing_gb / own["bus_gb_per_second"])
        return {"floor_seconds": seconds, "crossing_gb": crossing_gb}
    if "missed_gb" not in own:
        # After a long prompt the peak is the prompt's, so a token says what it reads.
        needed_gb = plain.get("read_gb", plain["peak_vram_gb"]) - plain["packing_saves_gb"]
        crossing = (needed_gb - own["free_gb"]) / own["bus_gb_per_second"]
        return {"floor_seconds": max(plain["seconds"], crossing)}
    # A mixture moves only its misses. One slow sample of the bus would flatter it.
    packed_share = (1 - plain["packing_saves_gb"] / own["weights_gb"]) / own["stored_share"]
    crossing = own["missed_gb"] * min(1, packed_share) / best_bus
    if own["misses_known_ahead"] or not crossing:
        return {"floor_seconds": max(plain["seconds"], crossing)}
    if "gpu_seconds" in plain:  # the host queues each layer while the GPU works on earlier ones
        return {"floor_seconds": max(plain["seconds"], plain["gpu_seconds"] + crossing)}
    # All the time that is added is put down to the misses, so their true rate is no lower.
    slowness = (own["seconds"] - plain["seconds"]) / crossing
    return {"floor_seconds": plain["seconds"] + crossing, "bus_over_misses_rate": slowness}


class Outcome:
    """One case's figures, given those of every run. A run that failed has None."""

    def __init__(self, case, measured):
        self.case, run = case, case.run
        needed = [each for each in (run, run.plain, case.baseline) if each in measured]
        self.ran = all(measured[each] for each in needed)
        self.figures, self.references, self.identical = measured[run], {}, None
        if not self.ran:
            return
        own, plain, baseline = self.figures, measured.get(run.plain), measured.get(case.baseline)
        if plain:
            plain = plain | {"seconds": own.get("plain_seconds", plain["seconds"])}
            # Without the engine, ComfyUI's own results on a small card are the ones to equal.
            expected = baseline if baseline and run.offloader == "aimdo-no-engine" else plain
            if "digests" in own:
                self.identical = set(own["digests"]) <= set(expected["digests"])
            if "peak_vram_gb" in own and "bus_gb_per_second" in own:
                best_bus = max(each["bus_gb_per_second"] for each in measured.values() if each)
                self.figures = own = own | _floor(own, plain, best_bus)
        peers = [each for other, each in measured.items() if each and other.is_peer_of(run)]
        references = {
            "plain": plain,
            "floor": "floor_seconds" in own and {"seconds": own["floor_seconds"]},
            "baseline": baseline,
            "peer": run.is_ours and min(peers, key=lambda each: each["seconds"], default=None),
        }
        self.references = {name: each for name, each in references.items() if each}

    @property
    def is_right(self):
        """A peer promises nothing about its bits."""
        return self.identical is not False or self.case.run.is_peer

    def value(self, bound):
        """None if it is a ratio to something that was not run."""
        figure, _, reference = bound.partition("/")
        if not reference:
            return self.figures.get(figure)
        other = self.references.get(reference)
        return other and self.figures[figure] / other[figure]


def show(outcome, check):
    """Returns whether it ran, with the right outputs and, unless it is a check, within bounds."""
    run = outcome.case.run
    if not outcome.ran:
        print(f"{run}: FAILED, or a run that it is compared with did")
        return str(run) in KNOWN_TO_FAIL
    outputs = {True: "identical", False: "DIFFERENT", None: "not compared"}[outcome.identical]
    right = outcome.is_right
    if check:
        streamed_mb = 1e3 * outcome.figures.get("streamed_gb", 0)
        streamed = f", with {streamed_mb:.1f} MB streamed in a pass" if streamed_mb else ""
        print(f"{run}: outputs {outputs}{streamed}", flush=True)
        return right
    ratios = [f"{outcome.value(f'seconds/{name}'):.3f} x {name}" for name in outcome.references]
    if "prompt_seconds" in outcome.figures:
        ratios.append(f"prompt {outcome.value('prompt_seconds/plain'):.3f} x plain")
    print(f"\n{run}:", ", ".join([*ratios, f"outputs {outputs}"]))
    figures = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value!r}"
        for name, value in outcome.figures.items()
        if name != "digests"
    )
    print(textwrap.fill(" ".join(figures), 100, initial_indent="  ", subsequent_indent="  "))
    for bound, most in outcome.case.bounds.items():
        if (value := outcome.value(bound)) is None:
            print(f"  not measured: {bound}")
            right &= bound.endswith("/peer")  # which runs only if it is chosen too
        else:
            right &= verdict(bound, value, most)
    print()
    return right
