"""Threads that commit in step share each call, where a call takes a block."""

from concurrent.futures import ThreadPoolExecutor

from fednode.sdk.client.shared_calls import SharedCalls
from fednode.v1 import api_pb2 as api
from tests.support.peers import eventually

THREADS, ROUNDS = 8, 3
FOR_EVER = 3600


def commit(calls, name):
    request = api.CommitRequest(proposals=[api.Proposal(name=name)])
    assert [one.detail for one in calls.commit(request).receipts] == [name]


def answered(request):
    return api.CommitResponse(receipts=[api.Receipt(detail=one.name) for one in request.proposals])


def test_a_call_waits_for_the_threads_that_the_last_one_answered():
    sizes = []

    def send(request):
        if not sizes:
            eventually(lambda: len(calls._waiting) == THREADS - 1)
        sizes.append(len(request.proposals))
        return answered(request)

    def work(thread):
        for _ in range(ROUNDS + (thread == 0)):
            commit(calls, str(thread))

    calls = SharedCalls(send, linger=FOR_EVER)
    with ThreadPoolExecutor(THREADS) as pool:
        first = pool.submit(work, 0)
        eventually(lambda: calls._calls)
        list(pool.map(work, range(1, THREADS)))
        first.result()
    assert sizes == [1] + [THREADS] * ROUNDS


def test_it_goes_without_a_thread_that_does_not_come_back():
    calls = SharedCalls(answered, linger=0.01)
    calls._expect(THREADS)
    commit(calls, "alone")
