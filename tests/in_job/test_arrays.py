"""The collectives on NumPy arrays and objects, on any number of instances."""

import array
import multiprocessing
import sys

import numpy as np
import pytest

import podrun

job = podrun.init()
ME, N = job.instance, job.num_instances
NUMBERS = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "c8", "c16"]


def of(instance, shape=(2, 3, 4), dtype="f4"):
    values = np.random.default_rng(instance).integers(0, 20, (2, *shape))
    return np.array(values[0] + 1j * values[1] if "c" in dtype else values[0], dtype)


def everyones(*args, **kwargs):
    return np.stack([of(instance, *args, **kwargs) for instance in range(N)])


def test_no_framework_is_imported():
    assert not {"torch", "tensorflow", "jax", "keras"} & sys.modules.keys()


def test_there_is_one_job():
    assert podrun.init() is job
    assert podrun.init(num_replicas=N) is job
    assert (job.replicas, job.members) == (range(ME, ME + 1), list(range(N)))
    with pytest.raises(ValueError, match="cannot change to 7"):
        podrun.init(num_replicas=7)


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4), (200_001,)])
def test_sums_broadcasts_and_gathers(dtype, shape):
    own, expected = of(ME, shape, dtype), everyones(shape, dtype)
    gathered = job.all_gather(own)
    assert gathered.dtype == own.dtype
    np.testing.assert_array_equal(gathered, expected, strict=True)
    np.testing.assert_array_equal(job.broadcast(own.copy(), root=N - 1), expected[-1])
    assert job.all_reduce(own) is own
    np.testing.assert_array_equal(own, expected.sum(0))


@pytest.mark.parametrize("op", ["mean", "min", "max"])
def test_the_other_operations(op):
    np.testing.assert_array_equal(job.all_reduce(of(ME), op), getattr(everyones(), op)(0))


def test_bools_have_any_and_all():
    assert job.all_reduce(np.array([ME == 0, False]), "max").tolist() == [True, False]
    assert job.all_reduce(np.array([ME > 0, True]), "min").tolist() == [False, True]


@pytest.mark.parametrize(
    "view",
    [lambda a: a[:, ::2], lambda a: a.T, lambda a: a[::-1, 1, ::-3], lambda a: a[..., 1:3]],
)
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_a_strided_view_is_changed_and_nothing_beside_it(view, dtype):
    own, expected = of(ME, dtype=dtype), of(ME, dtype=dtype)
    np.testing.assert_array_equal(job.all_gather(view(own))[0], view(of(0, dtype=dtype)))
    view(expected)[...] = view(everyones(dtype=dtype).sum(0))
    job.all_reduce(view(own))
    np.testing.assert_array_equal(own, expected)


def test_instances_may_differ_in_memory_order():
    own = np.asfortranarray(of(ME)) if ME else of(ME)
    np.testing.assert_array_equal(job.all_reduce(own), everyones().sum(0))


def test_unaligned_arrays_and_other_buffers_work():
    unaligned = np.frombuffer(bytearray(17), "f8", offset=1)
    unaligned[:] = 1
    assert job.all_reduce(unaligned).tolist() == [N, N]
    assert job.all_reduce(array.array("i", [2])) == array.array("i", [2 * N])


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__


class OldDLPack:
    """As PyTorch was before DLPack 1.0."""

    data_ptr = None

    def __init__(self, values):
        self.__dlpack__ = lambda: values.__dlpack__()


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_dlpack_works_in_place_and_lets_go(wrap):
    own = of(ME)
    references = sys.getrefcount(own)
    job.all_reduce(wrap(own))
    job.all_reduce(wrap(own[:, 1]), "max")
    np.testing.assert_array_equal(own, everyones().sum(0))
    assert sys.getrefcount(own) == references


def test_a_contiguous_array_is_not_copied():
    def growth(values):
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before = peak_kib()
        job.all_reduce(values)
        return peak_kib() - before

    def peak_kib():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    values = np.ones(32 << 20, "f4")
    assert growth(values) < 8 << 10
    assert growth(OnlyDLPack(values)) < 8 << 10
    assert growth(values[::2]) > 48 << 10


def frozen():
    values = np.ones(3)
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    ("values", "op", "error", "message"),
    [
        (frozen(), "sum", ValueError, "read-only.*give it a copy"),
        (OnlyDLPack(frozen()), "sum", ValueError, "read-only"),
        (np.float32(1), "sum", TypeError, "a float32 is no array"),
        (np.lib.stride_tricks.as_strided(np.ones(1), (3,), (0,)), "sum", ValueError, "expanded"),
        (np.array(["a"]), "sum", TypeError, "an array of <U1 is not supported"),
        (np.array([None]), "sum", TypeError, "an array of object is not supported"),
        (np.ones(2, ">f4"), "sum", TypeError, "byte order"),
        (np.ones(2, np.longdouble), "sum", TypeError, "float128 is not supported"),
        (np.zeros(2, "datetime64[s]"), "sum", TypeError, "dense array of numbers"),
        ([1.0], "sum", TypeError, "a list is no array"),
        (np.ones(2, bool), "sum", TypeError, "bools have no sum"),
        (np.ones(2, complex), "max", TypeError, "complex numbers have no max"),
        (np.ones(2, int), "mean", ValueError, "integers have no exact mean"),
        (np.ones(2), "avg", ValueError, 'there is no op "avg"'),
    ],
)
def test_bad_arguments_are_refused_and_the_job_goes_on(values, op, error, message):
    with pytest.raises(error, match=message):
        job.all_reduce(values, op)
    job.barrier()


def test_a_read_only_array_can_be_gathered():
    assert job.all_gather(frozen()).shape == (N, 3)


@pytest.mark.parametrize("root", [-1, N])
def test_the_root_must_be_a_member(root):
    with pytest.raises(ValueError, match=f"{root}"):
        job.broadcast(np.ones(1), root)


@pytest.mark.parametrize("size", [0, 10, 1 << 20])
def test_objects_of_unequal_sizes(size):
    values = [{"instance": instance, "text": "x" * size * instance} for instance in range(N)]
    assert job.all_gather_object(values[ME]) == values
    assert job.broadcast_object(values[ME], root=N - 1) == values[-1]


def test_a_subgroup_spans_its_members_only():
    chosen = {0, N - 1}
    group = job.subgroup(chosen)
    assert (group is None) == (ME not in chosen)
    if group:
        assert group.members == sorted(chosen)
        assert group.all_reduce(np.ones(1)) == len(chosen)
        assert group.broadcast_object(ME, root=N - 1) == N - 1
        assert group.all_gather_object("x" * 5000 * ME) == [
            "x" * 5000 * one for one in group.members
        ]


def test_a_forked_child_is_refused_and_does_no_harm():
    def child(answers):
        try:
            job.barrier()
        except podrun.Error as error:
            answers.put((podrun.init().instance, str(error)))

    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    process = context.Process(target=child, args=(answers,))
    process.start()
    instance, message = answers.get(timeout=60)
    process.join()
    assert instance == ME
    assert "forked child" in message
    assert job.all_reduce(np.ones(1)) == N


@pytest.mark.parametrize("dtype", ["f4", "c16", "i2"])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 100_001)])
def test_shared_zeros_are_ones_own_and_sum_like_any_array(shape, dtype):
    shared = job.shared_zeros(shape, dtype)
    np.testing.assert_array_equal(shared, np.zeros(shape, dtype), strict=True)
    shared[...] = of(ME, shape, dtype)
    job.barrier()
    np.testing.assert_array_equal(shared, of(ME, shape, dtype))
    np.testing.assert_array_equal(job.all_reduce(shared), everyones(shape, dtype).sum(0))


def test_a_view_keeps_shared_memory_and_nonsense_is_refused():
    view = job.shared_zeros(100_000)[50_000:]
    view += 1
    assert (job.all_reduce(view) == N).all()
    assert view.dtype == np.zeros(1).dtype
    with pytest.raises(TypeError, match="array of numbers"):
        job.shared_zeros(3, object)
    with pytest.raises(ValueError, match="negative"):
        job.shared_zeros(-1)
    with pytest.raises(ValueError, match="the limit is 1 TiB"):
        job.shared_zeros(1 << 40)


def test_a_broadcast_larger_than_the_caches_arrives_whole():
    pattern = np.arange(9_000_001, dtype="i4")
    assert (job.broadcast((pattern + ME)[1:], N - 1) == pattern[1:] + N - 1).all()
