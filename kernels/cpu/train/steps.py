"""The kernel that runs many optimiser steps in one call.

A step scores the batch's shards and then updates the parameters; a graph model's encoder, or a
derived table, adds phases around the scoring. A shard's rows of the owner mode stay in one core's
cache from step to step; see `shards`.
"""

from typing import Any, NamedTuple

from numba import types

from fasttucker.kernels.cpu.runtime.jit import helper, subroutine
from fasttucker.kernels.cpu.runtime.linking import Interface
from fasttucker.kernels.cpu.runtime.memory import Address, Span, prefetch, span, spans
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import COUNTERS, FIRST, Seat, next_task
from fasttucker.kernels.cpu.scores.entries import (
    CACHED_SIZE,
    DERIVE,
    ENTRIES,
    FOLD,
    TRAIN,
    Entries,
    call_score,
    row_of,
)
from fasttucker.kernels.cpu.scores.grouping import first_at_least
from fasttucker.kernels.cpu.train import adam
from fasttucker.kernels.cpu.train.exchange import Slots, call_exchanged_score, call_exchanged_update
from fasttucker.kernels.cpu.train.row_updates import call_row_update
from fasttucker.kernels.cpu.train.shuffle import Fill, fill_window, following, open_window

LIST_ROWS, FIRST_LAYER, LATER_LAYERS, SCORE = range(4)
MERGE, LATER_LAYERS_BACK, FIRST_LAYER_BACK, UPDATE = range(4, 8)
_AHEAD = 1024  # Entries.


class Scoring(NamedTuple):
    """The score function, what it reads and adds to, and how a batch is cut for it."""

    function: int
    sizes: Address
    params: Address
    grads: Address
    chunk: int
    is_grouped: bool
    owner: int
    cuts: Address
    fetched: int  # A bit for each table that other cores update, and a shard reads most of.
    loss: int
    loss_scale: float
    sigmoid: int
    smoothness: Address


class Updating(NamedTuple):
    """Directories for `adam.Tables`, Adam's settings, and the function of `row_updates`, or 0.

    Tasks from `first_dense` on share out the tables whose bit is set in `dense`. In sparse
    Adam, those from `first_mode` on take a mode each.
    """

    params: Address
    grads: Address
    means: Address
    squares: Address
    common: int
    dense: int
    first_dense: int
    first_mode: int
    lr: float
    l2: float
    nonnegative: bool
    sparse: bool
    by_rows: int
    notes: Address
    widths: Address
    history: Address


class Setup(NamedTuple):
    """What stays the same throughout a fit. `phases` has each phase's number of tasks.

    The last three are the addresses of functions, or 0 for one that this fit does not need.
    """

    phases: tuple[int, ...]
    batch_size: int
    pitch: int
    scoring: Scoring
    updating: Updating
    slots: Slots
    exchanged_score: int
    exchanged_update: int
    encoder: int


class Steps(NamedTuple):
    """So many `entries` of a window, from one of its batches on, and the next window to fill.

    The call has taken `rounds` steps before these, and goes on through `later` whole windows.
    """

    setup: Setup
    graphs: Address
    window: tuple[Address, Address]
    first_batch: int
    entries: int
    earlier_steps: int
    losses: Address
    fill: Fill
    rounds: int
    later: int


def _encoder_arguments(real: Any) -> tuple[Any, ...]:
    """(state, tables, (entries, count, memory), phase, task, step)."""
    batch = types.Tuple([ENTRIES, types.int64, Span(types.uint8)])
    return Span(types.int64), adam.tables_type(real), batch, types.int64, types.int64, types.int64


ENCODER = Interface(_encoder_arguments)
_call_encoder = ENCODER.call


@helper
def _open(plan: Plan, directory: Address) -> Span:
    return spans(span(directory, types.int64), plan.real)


@helper
def _batch(plan: Plan, steps: Steps, step: int) -> tuple[Entries, int]:
    """A step's entries, and how many. The one after the last has none."""
    start = (steps.first_batch + step) * steps.setup.pitch
    count = max(0, min(steps.setup.batch_size, steps.entries - step * steps.setup.batch_size))
    return (span(steps.window[0], types.int32)[start * plan.order :], plan.order), count


@helper
def _shard_bounds(setup: Setup, entries: Entries, count: int, shard: int) -> tuple[int, int]:
    owner = setup.scoring.owner
    if owner < 0:
        return shard * count // setup.phases[SCORE], (shard + 1) * count // setup.phases[SCORE]
    cuts = span(setup.scoring.cuts, types.int64)
    begin = first_at_least(entries, count, owner, cuts[shard])
    return begin, first_at_least(entries, count, owner, cuts[shard + 1])


@helper
def _prefetch_rows(
    plan: Plan, params: Span, grads: Span, ranks: Span, entries: Entries, count: int
) -> None:
    """Scoring is too busy to run far ahead, so it would wait for each row of a large table."""
    for mode in range(plan.order):
        for entry in range(count if params[mode].size > CACHED_SIZE else 0):
            at = row_of(entries, entry, mode) * ranks[mode]
            last = at + ranks[mode] - 1
            while at < last + plan.lanes:
                prefetch(params[mode], min(at, last))
                prefetch(grads[mode], min(at, last))
                at += plan.lanes


@helper
def _score_shard(
    plan: Plan,
    steps: Steps,
    tables: adam.Tables,
    step: int,
    shard: int,
    is_first: bool,
    memory: Span,
) -> float:
    """Add a shard's gradients to its own buffers, and return its summed loss."""
    setup = steps.setup
    scoring = setup.scoring
    sizes = span(scoring.sizes, types.int64)
    cuts = span(scoring.cuts, types.int64)
    params = _open(plan, scoring.params)
    grads = _open(plan, scoring.grads)[shard * params.size :]
    entries, count = _batch(plan, steps, step)
    records = entries[0]
    _, values, weights = open_window(plan, steps.window)
    targets = values[(steps.first_batch + step) * setup.pitch :]
    objective = scoring.loss, scoring.loss_scale, 1 / count, weights.size, scoring.sigmoid

    begin, end = _shard_bounds(setup, entries, count, shard)

    # Lines from other cores cross far faster in order than when they are needed: the start of the
    # next batch, and for a thread's first shard the tables that have just been updated.
    for at in range(begin + setup.pitch, min(end, begin + _AHEAD) + setup.pitch, 16):
        prefetch(targets, at)
        for line in range(plan.order):
            prefetch(records, at * plan.order + 16 * line)
    for table in range(params.size if is_first else 0):
        for at in range(0, grads[table].size if scoring.fetched >> table & 1 else 0, plan.lanes):
            prefetch(params[table], at)
            grads[table][at] = 0

    # Score them, a chunk at a time.
    loss = 0.0
    if setup.exchanged_score:
        function = scoring.function, sizes, scoring.chunk, params, grads, objective
        arguments = (setup.slots, *function, records, targets, (shard, begin, end), memory)
        loss = call_exchanged_score(plan, setup.exchanged_score, arguments)
        begin = end
    while begin < end:
        chunk = records[begin * plan.order :], plan.order
        size = min(scoring.chunk, end - begin)
        if scoring.is_grouped:
            _prefetch_rows(plan, params, grads, sizes, chunk, size)
        job = sizes, TRAIN, params, grads, chunk, size, targets[begin:], objective, memory
        loss += call_score(plan, scoring.function, job)
        begin += size

    # Each shard adds the penalty for its own rows, and the first for those of other modes.
    smoothness = span(scoring.smoothness, plan.real)
    for mode in range(plan.order):
        if smoothness[mode] and (mode == scoring.owner or shard == 0):
            top = cuts[shard] if mode == scoring.owner else 0
            bottom = cuts[shard + 1] if mode == scoring.owner else 2**31
            factor = tables.params[mode]
            adam.add_smoothness(
                factor, tables.grads[mode], sizes[mode], smoothness[mode], top, bottom
            )
    return loss


@helper
def _derive(plan: Plan, steps: Steps, task: int, memory: Span) -> None:
    """Make the score's derived table, or fold its gradient. Neither reads an entry."""
    scoring = steps.setup.scoring
    tables = _open(plan, scoring.params), _open(plan, scoring.grads)
    batch = _batch(plan, steps, 0)[0], 0, span(steps.window[1], plan.real)
    job = span(scoring.sizes, types.int64), task, *tables, *batch, (0, 0.0, 0.0, 0, 0), memory
    call_score(plan, scoring.function, job)


@helper
def _merge(plan: Plan, setup: Setup, tables: adam.Tables, task: int) -> None:
    """Move a piece of the even shards' gradients to shard 0's, or of the odd ones' to shard 1's.

    Two threads take the shards in turn, so none of this then crosses between their cores.
    """
    grads = _open(plan, setup.scoring.grads)
    count = tables.params.size
    for table in range(task % 2 * count, (task % 2 + 1) * count):
        size = 0 if tables.common >> table % count & 1 else grads[table].size
        piece = -(-size // (8 * setup.phases[MERGE])) * 16
        begin = min(size, task // 2 * piece)
        summed = grads[table][begin:]
        for other in range(table + 2 * count, grads.size, 2 * count):
            part = grads[other][begin:]
            for at in range(min(piece, size - begin)):
                summed[at] += part[at]
                part[at] = 0


@helper
def _update(
    plan: Plan, steps: Steps, tables: adam.Tables, step: int, task: int, memory: Span
) -> None:
    """One task's part of Adam's step."""
    setup = steps.setup
    updating = setup.updating
    tasks = setup.phases[UPDATE]
    number = steps.earlier_steps + step + 1
    rule = adam.step_rule(updating.lr, updating.l2, updating.nonnegative, number, False)
    for table in range(tables.params.size if task >= updating.first_dense else 0):
        if updating.dense >> table & 1:
            parts = tasks - updating.first_dense
            adam.update_part(plan, tables, table, task - updating.first_dense, parts, rule)

    if updating.sparse:
        rule = adam.step_rule(updating.lr, updating.l2, updating.nonnegative, number, True)
    if setup.exchanged_update:
        call_exchanged_update(
            plan, setup.exchanged_update, (setup.slots, tables, task, rule, memory)
        )
    if not updating.by_rows:
        return
    notes = span(updating.notes, types.int64)
    own = notes, span(updating.widths, types.int64), span(updating.history, plan.real)
    if not updating.sparse:  # Rows that wait catch up for the next batch.
        entries, count = _batch(plan, steps, step + 1)
        arguments = tables, own, (entries, count, memory), (step, task, tasks), rule
        call_row_update(plan, updating.by_rows, arguments)
        return
    # Sparse Adam moves the owner's rows shard by shard, and any other mode's in one task.
    entries, count = _batch(plan, steps, step)
    for mode in range(plan.order):
        begin = 0
        end = count if task == updating.first_mode + mode else 0
        if mode == setup.scoring.owner:
            begin, end = _shard_bounds(setup, entries, count, min(task, setup.phases[SCORE] - 1))
        if begin < end and (mode != setup.scoring.owner or task < setup.phases[SCORE]):
            batch = (entries[0][begin * plan.order :], plan.order), end - begin, memory
            call_row_update(plan, updating.by_rows, (tables, own, batch, (step, mode, 1), rule))


@subroutine
def _take_steps(plan: Plan, steps: Steps, seat: Seat, memory: Span) -> None:
    setup = steps.setup
    updating = setup.updating
    params = _open(plan, updating.params)
    grads = _open(plan, updating.grads)
    means = _open(plan, updating.means)
    tables = adam.Tables(params, grads, means, _open(plan, updating.squares), updating.common)
    rounds = -(-steps.entries // setup.batch_size)
    losses = span(steps.losses, types.float64)[steps.rounds * setup.phases[SCORE] :]
    scored = -1
    ticket = FIRST
    while True:
        ticket = next_task(seat, setup.phases, steps.rounds + rounds, ticket)
        number, phase, task, _ = ticket
        if number < 0:
            return
        step = number - steps.rounds
        if phase == UPDATE:
            _update(plan, steps, tables, step, task, memory)
        elif phase == MERGE:
            _merge(plan, setup, tables, task)
        elif phase == SCORE:
            loss = _score_shard(plan, steps, tables, step, task, scored < step, memory)
            losses[task * rounds + step] = loss
            scored = step
        elif not setup.encoder:
            _derive(plan, steps, DERIVE if phase == FIRST_LAYER else FOLD, memory)
        elif phase != LIST_ROWS or step == 0:
            # After the first step, the encoder lists the next one's rows in otherwise idle time.
            if phase == FIRST_LAYER_BACK and task >= setup.phases[phase] - plan.order:
                step += 1
                phase = LIST_ROWS
                task %= plan.order
            entries, count = _batch(plan, steps, step)
            state = span(steps.graphs, types.int64)
            arguments = state, tables, (entries, count, memory), phase, task, step
            _call_encoder(plan, setup.encoder, arguments)


@helper
def train_steps(plan: Plan, steps: Steps, seat: Seat, memory: Span) -> None:
    """Train on consecutive batches, writing each shard's summed loss, and fill the next window.

    The first thread starts on the steps and the others on the window, and each then helps out. If
    all can share the dealing, they take the steps together first.
    """
    counters, member, members = seat
    stepping = min(members, max(steps.setup.phases))
    fills_first = member > 0 and steps.fill.source.dealing.tasks == 1
    filling = counters[COUNTERS:], member, members
    while True:
        for turn in range(0 if fills_first else 1, 3):  # So that each part is compiled once.
            if turn != 1:
                fill_window(plan.windows, steps.fill, filling, memory)
            elif member < stepping:
                _take_steps(plan, steps, (counters, member, stepping), memory)
        if not steps.later:
            return
        taken = steps.entries // steps.setup.batch_size
        steps = Steps(
            steps.setup,
            steps.graphs,
            steps.fill.target,
            steps.first_batch,
            steps.fill.size,
            steps.earlier_steps + taken,
            steps.losses,
            following(steps.fill, steps.window),
            steps.rounds + taken,
            steps.later - 1,
        )
