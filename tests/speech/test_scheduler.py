"""The scheduler, with a list of columns in place of the model's cache."""

import random

import pytest

from offroad.speech.options import Options
from offroad.speech.scheduler import PAGE_SIZE, Request, Scheduler


def request(columns, max_frames=5):
    return Request(list(columns), Options(), 0, max_frames)


def test_first_come_first_served_within_the_limits():
    scheduler, requests = Scheduler(2, 10, 0), [request([(1, 0)] * size) for size in (7, 6, 1)]
    scheduler.waiting.extend(requests)
    assert scheduler.admit() == requests[:2]
    slices = scheduler.plan_prefill()
    assert [(piece.start, piece.stop, piece.is_last) for piece in slices] == [(0, 7, True), (0, 3, False)]
    for piece in slices:
        scheduler.prefilled(piece, stops=False)
    assert scheduler.plan_decode() == requests[:1]
    scheduler.decoded(requests[0], (5, 2), stops=True)
    assert (requests[0].finish, requests[0].frames, scheduler.admit()) == ("stop", [(2,)], requests[2:])


@pytest.mark.parametrize("seed", range(20))
def test_every_request_sees_its_own_columns(seed):
    draw, cache, table, requests = random.Random(seed), {}, {}, []
    scheduler = Scheduler(draw.randint(1, 4), draw.randint(1, 60), draw.choice([0, 48, 4096]))
    voices = [[(7, code)] * 40 for code in (0, 1)]  # the same tokens, with other codes

    def run(each, start, columns):
        table.update({(slot, index): page for slot, index, page in scheduler.take_new_pages()})
        place = [(table[each.slot, i // PAGE_SIZE], i % PAGE_SIZE) for i in range(start + len(columns))]
        assert [cache[spot] for spot in place[:start]] == each.columns[:start]
        cache.update(zip(place[start:], columns, strict=True))

    while len(requests) < 30 or scheduler.running or scheduler.waiting:
        if len(requests) < 30 and draw.random() < 0.3:
            requests.append(
                request(
                    draw.choice(voices) + [(draw.randrange(2), 0)] * draw.randrange(30), draw.randint(1, 40)
                )
            )
            scheduler.waiting.append(requests[-1])
        if requests and draw.random() < 0.03:
            scheduler.finish(draw.choice(requests), "cancelled")
        scheduler.admit()
        for piece in scheduler.plan_prefill():
            run(piece.request, piece.start, piece.request.columns[piece.start : piece.stop])
            scheduler.prefilled(piece, draw.random() < 0.05)
        for each in scheduler.plan_decode():
            run(each, each.computed, [column := (9, draw.randrange(2))])
            scheduler.decoded(each, column, draw.random() < 0.03)
    assert (
        all(each.finish and len(each.frames) <= each.max_frames for each in requests)
        and scheduler.pages.in_use == 0
    )
