"""Prints the benchmark's table, and checks each target."""

from statistics import median

from benchmarks.common.harness import card_name, verdict

GB = 1e9
STAGING_BYTES = 64 << 20


def floor_seconds(result, plain):
    """Nothing can beat the resident model, nor move what cannot fit faster than the bus."""
    cannot_fit = plain["weight_bytes"] + plain["activation_bytes"] - result["free_bytes"]
    return max(plain["seconds"], cannot_fit / result["bus"])


def print_table(results, plains):
    plain = plains["native"]
    print(
        f"\n{plain['gpu']}: {plain['weight_bytes'] / GB:.1f} GB of weights, "
        f"{plain['activation_bytes'] / GB:.2f} GB of activations\n\n"
        f"{'':24}{'card':>11}{'step s':>8}{'floor s':>9}{'x floor':>9}{'bus GB/s':>10}"
        f"{'start s':>9}{'+RAM GB':>9}  output"
    )
    for result in sorted(results, key=lambda result: -(result["card"] or 1 << 20)):
        plain = plains[result["allocator"]]
        name = f"{result['name']} ({result['allocator']})"
        row = f"{name:24}{card_name(result['card']):>11}"
        if result.get("failed"):
            print(f"{row}  failed")
            continue
        floor = floor_seconds(result, plain)
        print(
            f"{row}{result['seconds']:8.3f}{floor:9.3f}{result['seconds'] / floor:9.3f}"
            f"{result['bus'] / GB:10.1f}{result.get('start_seconds', 0):9.2f}"
            f"{result['added_ram_bytes'] / GB:9.2f}  "
            + ("identical" if result["digests"] == plain["digests"] else "different")
        )


def checks(ours, peers, plain):
    """Yields what was measured, its value, and the most that it may be."""
    yield "outputs unlike the plain model's", len(set(ours["digests"]) - set(plain["digests"])), 0
    yield "seconds to the end of the first step", ours["start_seconds"], 3
    yield "added RAM / weights", ours["added_ram_bytes"] / plain["weight_bytes"], 0.05
    if ours["card"]:
        yield "step / floor", ours["seconds"] / floor_seconds(ours, plain), 1.10
        squeezes = ours["squeezes"]
        seconds = median(each["third_seconds"] / each["usual_seconds"] for each in squeezes)
        yield "third step after a 4 GiB tensor / usual", seconds, 1.03
        streamed = median(each["third_bytes"] for each in squeezes)
        yield "bytes that it streams / usual", streamed / ours["streamed_bytes"], 1.03
    else:
        yield "step / plain", ours["seconds"] / plain["seconds"], 1.03
        yield "bytes uploaded after the first pass", ours["later_uploads"], 0
        yield "page-locked bytes beyond staging", max(0, ours["pinned_bytes"] - STAGING_BYTES), 0
    for peer in peers:
        if peer["card"] == ours["card"] and ours["allocator"] == "native":
            yield f"step / {peer['name']}", ours["seconds"] / peer["seconds"], 1
            if "hit_microseconds" in peer:
                mine, theirs = ours["hit_microseconds"], peer["hit_microseconds"]
                yield f"fault and unpin, {mine:.2f} us / {theirs:.2f} us", mine / theirs, 0.25


def show(results):
    """Returns whether everything ran and met every target."""
    plains = {result["allocator"]: result for result in results if result["name"] == "plain"}
    if any(plain.get("failed") for plain in plains.values()):
        print("The plain model did not run, so there is no floor.")
        return False
    print_table(results, plains)
    ran = [result for result in results if not result.get("failed")]
    peers = [result for result in ran if result["name"] not in ("plain", "aimdo")]
    all_met = len(ran) == len(results)
    for ours in (result for result in ran if result["name"] == "aimdo"):
        print(
            f"\naimdo ({ours['allocator']}), {card_name(ours['card'])}: streams "
            f"{ours['streamed_bytes'] / GB:.2f} GB and stalls {ours['stall_seconds']:.3f} s a step"
            f"; the weights' own pages cross the bus at {ours['weights_bus'] / GB:.1f} GB/s"
        )
        for label, value, most in checks(ours, peers, plains[ours["allocator"]]):
            all_met &= verdict(label, value, most)
    return all_met
