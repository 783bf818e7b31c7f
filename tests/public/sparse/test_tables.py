"""Sites and tables from generated kernels, against plain loops over a dictionary of the sites."""

import itertools
import random

import pytest
import torch

import convgen
from benchmarks import sparse_counts, sparse_models
from convgen import sparse
from convgen.codegen.planning.sparse import TILE
from convgen.codegen.specs.window import Axis
from convgen.compat.spconv import pytorch as spconv
from convgen.runtime.base.memo import Memo
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.sparse import launching, reach, table
from convgen.runtime.sparse.sites import Sites
from tests.support import DEVICE

interpreted = pytest.mark.skipif(DEVICE.type != "cpu", reason="the counts come from the interpreter")


def drawn(rng, count, dims, side, low=0):
    cells = {(rng.randrange(3), *(low + rng.randrange(side) for _ in range(dims))) for _ in range(count)}
    return rng.sample(sorted(cells), len(cells))


def sites_of(cells):
    return Sites.of(torch.tensor(cells, dtype=torch.int32, device=DEVICE))


def window_of(cell, axes):
    ranges = [
        [at * a.stride - a.before + tap * a.dilation for tap in range(a.size)]
        for at, a in zip(cell[1:], axes, strict=True)
    ]
    return [(cell[0], *rest) for rest in itertools.product(*ranges)]


def joined(x, y, axes, taps):
    """Every (tap, row of x, row of y)."""
    rows = {cell: row for row, cell in enumerate(x)}
    windows = [window_of(cell, axes) for cell in y]
    return sorted(
        (tap, rows[window[own]], row)
        for row, window in enumerate(windows)
        for tap, own in enumerate(taps)
        if window[own] in rows
    )


def in_tiles(tiles):
    """Every (tap, row that is read, row that is written)."""
    parts = zip(*(tiles[name].tolist() for name in ("counts", "taps", "neighbours", "targets")), strict=True)
    found = []
    for count, taps, neighbours, targets in parts:
        for tap, sources in zip(taps[:count], neighbours, strict=False):
            assert max(sources) >= 0, "a tile lists a tap that it does not need"
            found += [(tap, source, target) for source, target in zip(sources, targets, strict=True) if source >= 0]
    return sorted(found)


CASES = {
    "submanifold": (1400, 3, 10, (Axis(3, 1, 1, 1),) * 3, "same", None),
    "down": (3000, 2, 50, (Axis(2, 2),) * 2, "window", None),
    "overlapping": (1300, 2, 40, (Axis(3, 2, 1, 1),) * 2, "window", None),
    "many taps": (300, 2, 16, (Axis(7, 1, 1, 3),) * 2, "same", tuple(range(48, -1, -1))),
    "a cross": (200, 2, 9, (Axis(3, 1, 1, 1),) * 2, "same", (4, 7, 1, 5, 3)),
    "dilated": (200, 2, 14, (Axis(2, 3, 2, -1), Axis(3, 2, 3, 2)), "window", None),
    "a long line": (90, 1, 99, (Axis(40, 3, 1, 5),), "window", None),
    "other sites": (150, 4, 3, (Axis(2, 1, 1, 1),) * 4, "other", None),
}


@pytest.mark.parametrize("name", CASES)
def test_every_form_of_a_table_has_exactly_the_pairs_that_meet(name, checked):
    (count, dims, side, axes, result, taps), rng = CASES[name], random.Random(0)
    cells = drawn(rng, count, dims, side, low=-5)
    x = sites_of(cells)
    y = {
        "same": lambda: x,
        "window": lambda: reach.reached(x, axes, False, None),
        "other": lambda: sites_of(drawn(rng, count, dims, side, -4)),
    }[result]()
    found = table.between(x, y, axes, taps)
    expected = joined(cells, y.coords().tolist(), axes, taps or range(found.taps))
    assert expected and in_tiles(found.tiles(False)) == expected
    assert in_tiles(found.tiles(True)) == sorted((tap, target, source) for tap, source, target in expected)
    for rows, backwards in ((len(y), False), (len(x), True)):
        assert sorted(found.tiles(backwards)["targets"].flatten().tolist()) == [-1] * (-rows % TILE) + list(range(rows))
    lists = zip(found.pairs()["pairs"].tolist(), found.pairs()["counts"].tolist(), strict=True)
    assert (
        sorted((tap, *pair) for tap, (own, n) in enumerate(lists) for pair in zip(own[0][:n], own[1][:n], strict=True))
        == expected
    )
    if checked:
        own = {
            "submanifold": set(),
            "down": {"sparse_reach", "sparse_reverse"},
            "overlapping": {"sparse_reach", "sparse_reverse", "sparse_ranks"},
        }
        always = {f"sparse_{step}" for step in ("keys", "survey", "search", "tiles", "pairs")}
        assert checked.templates == always | own.get(name, checked.templates)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(12, 200))])
def test_a_window_reaches_the_sites_that_a_loop_finds(seed):
    rng = random.Random(seed)
    dims, transposed = 1 + seed % 3, seed % 2 == 1
    axes = tuple(
        Axis(rng.randint(1, 4), rng.randint(1, 3), rng.choice([1, 1, 2, 3]), rng.randint(-2, 4)) for _ in range(dims)
    )
    cells, shape = drawn(rng, 20, dims, 8, low=-3), rng.choice([None, (5,) * dims])
    if transposed:
        expected = {one for cell in cells for one in window_of(cell, axes)}
    else:
        expected = set()
        for sample, *rest in cells:
            starts = [
                [at + a.before - tap * a.dilation for tap in range(a.size)] for at, a in zip(rest, axes, strict=True)
            ]
            outputs = [
                [start // a.stride for start in own if start % a.stride == 0]
                for own, a in zip(starts, axes, strict=True)
            ]
            expected |= {(sample, *one) for one in itertools.product(*outputs)}
    inside = [list(cell) for cell in sorted(expected) if not shape or all(0 <= at < 5 for at in cell[1:])]
    assert reach.reached(sites_of(cells), axes, transposed, shape).coords().tolist() == inside


@pytest.mark.usefixtures("checked")
def test_repeats_are_found_across_the_blocks_of_a_survey():
    coords = torch.stack([torch.zeros(4100), torch.arange(4100.0).flip(0)], 1).long().to(DEVICE)
    coords[3, 1] = coords[4, 1]  # sorted, they are the last of one block and the first of the next
    sites, firsts, inverse = Sites.merging(coords)
    assert len(sites) == 4099 and torch.equal(sites.coords(), coords[firsts]) and inverse[2:6].tolist() == [2, 3, 3, 4]


@pytest.mark.long
def test_sorting_by_taps_lets_tiles_skip_taps(monkeypatch):
    def visited():
        x = Sites.of(sparse_models.rooms(2500)[0].to(DEVICE))
        up = table.between(x, reach.reached(x, halving := (Axis(2, 2),) * 3, False, None), halving).tiles(True)
        return [one["counts"].float().mean() for one in (table.between(x, x, (Axis(3, 1, 1, 1),) * 3).tiles(False), up)]

    level, up = visited()
    monkeypatch.setattr(table, "_UNSORTED_ROWS", 10**6)
    unsorted_level, unsorted_up = visited()
    assert level < 0.9 * unsorted_level and up < 1.5 < 7 < unsorted_up


def test_sites_too_far_apart_for_a_kernels_numbers_still_meet():
    cells = [(0, -(2**31)), (0, 2**31 - 2), (0, 2**31 - 1)]
    x, axes = sites_of(cells), (Axis(3, 1, 1, 1),)
    assert in_tiles(table.between(x, x, axes).tiles(False)) == joined(cells, cells, axes, range(3))
    assert reach.reached(x, (Axis(2, 2),), False, None).coords().tolist() == [[0, -(2**30)], [0, 2**30 - 1]]


@interpreted
def test_a_u_net_on_new_sites_asks_little_of_the_host():
    with torch.no_grad():
        counts = sparse_counts.second_step(sparse_models.PlainUNet(), 32, sites=20_000)
    assert counts.launches["sparse_gemm"] == 26 and counts.launches.total() + counts.operators.total() <= 100
    assert counts.waits == 5, "one for each level"


@interpreted
def test_a_submanifold_layer_never_waits_and_its_input_gradient_needs_no_table():
    coords, shape = sparse_models.rooms(1500)
    x = sparse.SparseTensor(torch.zeros(len(coords), 16, requires_grad=True), coords, shape)
    weight = torch.zeros(16, 16, 3, 3, 3, requires_grad=True)
    with sparse_counts.counting() as counts:
        y = sparse.conv(x, weight, padding=1, sites="input").features
        y.backward(torch.empty_like(y))
    assert (counts.waits, counts.launches["sparse_search"], counts.launches["sparse_tiles"]) == (0, 1, 1)


@interpreted
def test_a_spconv_network_waits_once_for_each_level_and_casts_only_around_its_layers_of_one_tap():
    model = sparse_models.spconv_minkunet(spconv, 16, ((16, 1), (16, 1), (16, 1), (16, 1)))
    counts = sparse_counts.training(model, sites=1500)
    # Its input, and there and back the weights of two shortcuts and the head, and the head's bias.
    assert (counts.waits, counts.casts) == (3, 1 + 2 * 4)


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize("spoiled", ["keys", "reached", "found"])
def test_auto_checks_a_kernels_first_results_and_leaves_wrong_ones_to_pytorch(spoiled, monkeypatch):
    def faulty(self, tensors):
        real(self, tensors)
        if any(view.buffer == spoiled for view in self.plan.main.writes):
            faults.append(tensors[spoiled].view(-1)[0].add_(1))

    real, faults, cells, axes = Launcher.__call__, [], [(0, 4), (0, 0), (0, 1)], (Axis(2, 2),)
    monkeypatch.setattr(Launcher, "__call__", faulty)
    monkeypatch.setattr(launching, "_seen", Memo(9))
    monkeypatch.setattr(launching, "_faulty", set())
    with convgen.backend("auto"), pytest.warns(match="wrong sparse sites") as warned:
        for _ in range(2):
            y = reach.reached(x := sites_of(cells), axes, False, None)
            assert in_tiles(table.between(x, y, axes).tiles(False)) == joined(cells, [(0, 0), (0, 2)], axes, range(2))
            assert len(y) == 2
    assert len(faults) == len(warned) == 1


def test_sites_can_be_made_where_no_kernel_runs(monkeypatch):
    def refuse(_):
        raise convgen.SpecError("no kernels here")

    monkeypatch.setattr("convgen.runtime.gpu.device.device_for", refuse)
    assert sites_of([(0, 2), (0, 1)]).order.tolist() == [1, 0]
