from itertools import count, islice

from qulymph.runtime.threads import map_in_threads


def test_map_in_threads_yields_in_order_and_consumes_its_input_lazily():
    items = count()
    assert list(islice(map_in_threads(lambda item: 2 * item, items), 3)) == [0, 2, 4]
    assert next(items) < 100
