from gpuyard.master.core.resources.selection import choose_workers


def test_the_best_distinct_workers_are_chosen_and_no_further_candidate_is_read():
    ranked = iter([("b", 1), ("b", 2), ("a", 3), ("c", 4)])
    assert list(choose_workers(ranked, 2).items()) == [("b", 1), ("a", 3)]
    assert list(ranked) == [("c", 4)]


def test_too_few_distinct_workers_give_none_at_all():
    assert choose_workers([("a", 1), ("a", 2), ("b", 3)], 3) == {}
