"""Requests whose work once grew with the square of their size."""

import json

from eval.limits_proxy import casings, numbers, refs
from tests import work
from tests.proxy.shapes import chat
from tests.rewrite import driver
from weaver.rewrite.finders import lists
from weaver.rewrite.labels import Labels


def growth(make):
    """Return how many times the work it takes, for 4 times the size."""
    return work.lines(make(400)) / work.lines(make(100))


def test_twins_are_labelled_in_linear_time():
    def make(size):
        send = driver.proxy(tag="ref@id")
        return lambda: send(chat(refs(["The same text."] * size)))

    assert growth(make) < 5


def test_so_are_the_names_of_a_first_hit_tried_as_labels():
    def make(size):
        first = dict.fromkeys(casings("document_number", size), 1) | {"text": "Some text."}
        return lambda: lists.json_list(json.dumps([first, *[{"text": "More."}] * size]))

    assert growth(make) < 5


def test_the_prompt_is_searched_only_for_numbers_that_are_near_a_label():
    class Prompt(list):
        def __contains__(self, number):
            self.append(number)
            return True

    searched = Prompt()
    assert not Labels({"987654": "1"}).is_miscited(f"{numbers(500)} 987655", searched)
    assert searched == ["987655"]
