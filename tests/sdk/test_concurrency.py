from contextvars import Context

from fednode.sdk.concurrency import Errand, if_abandoned


def test_an_abandoned_step_is_withdrawn_once_however_often_it_is_settled():
    withdrawn = []
    errand = Errand(lambda: if_abandoned(lambda: withdrawn.append(1)), Context(), admits=True)
    errand.run()
    errand.settle()
    errand.settle()
    assert withdrawn == [1]
