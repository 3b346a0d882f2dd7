"""`podrun.keras` beside plain Keras, on either back end and any layout."""

import os
import random
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from keras.src.backend.common.masking import get_keras_mask

import podrun
import podrun.keras
from podrun._audit import ending
from podrun._audit.step import Audit

job = podrun.init()
rng = np.random.default_rng(0)
X = rng.normal(size=(44, 4)).astype("f")
Y = (X.sum(1, keepdims=True) + rng.normal(size=(44, 1)) > 0).astype("f")
WEIGHTS = rng.uniform(0, 2, 44).astype("f")
QUIET = {"verbose": 0, "shuffle": False}


class Rows(keras.utils.PyDataset):
    def __init__(self, size, **options):
        super().__init__(**options)
        self.size, self.read, self.ends = size, [], 0

    def on_epoch_end(self):
        self.ends += 1

    def __len__(self):
        return -(-len(X) // self.size)

    def __getitem__(self, index):
        self.read.append(index)
        return tuple(one[index * self.size :][: self.size] for one in (X, Y, WEIGHTS))


def rows(size):
    return tf.data.Dataset.from_tensor_slices((X, Y, WEIGHTS)).batch(size)


def classifier(seed=0, loss="binary_crossentropy", **compiling):
    random.seed(seed)
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(1, "sigmoid", kernel_regularizer="l2", name="out")],
        name="classifier",
    )
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), loss, **compiling)
    return model


def with_metrics(seed=0, **compiling):
    weighted = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")]
    return classifier(seed, metrics=["accuracy"], weighted_metrics=weighted, **compiling)


def restart(model, like):
    """Saves the time to compile."""
    model.set_weights(like)
    for variable in model.optimizer.variables[2:]:
        variable.assign(np.zeros(variable.shape))


def assert_alike(ours, theirs):
    assert ours.history.history.keys() == theirs.history.history.keys()
    for name, values in theirs.history.history.items():
        assert ours.history.history[name] == pytest.approx(values, rel=1e-4), name
    for one, other in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def plain():
    model = with_metrics()
    start = model.get_weights()
    held_out = (X[:30], Y[:30], WEIGHTS[:30])
    model.fit(X, Y, 12, epochs=2, sample_weight=WEIGHTS, validation_data=held_out, **QUIET)
    return model, start, held_out


@pytest.mark.parametrize(
    ("sizes", "size"),
    [
        ({"micro_batch_size": 4}, 12),
        ({"micro_batches_per_step": 3, "reduce_metrics": "on_host"}, 4),
    ],
)
def test_all_inputs_train_as_in_plain_keras(sizes, size, plain):
    theirs, start, held_out = plain
    model = podrun.keras.distribute(with_metrics(seed=job.instance), **sizes)
    assert np.array_equal(model.get_weights()[0], start[0])
    for data in [
        {"x": X, "y": Y, "sample_weight": WEIGHTS, "batch_size": size},
        {"x": rows(size)},
        {"x": rows(size), "steps_per_epoch": 4},
        {"x": Rows(size, workers=2)},
        {"x": Rows(size, workers=2, use_multiprocessing=True)},
    ]:
        restart(model, start)
        model.fit(**data, epochs=2, validation_data=held_out, **QUIET)
        assert_alike(model, theirs)
    expected = theirs.evaluate(X, Y, sample_weight=WEIGHTS, verbose=0, return_dict=True)
    assert model.evaluate(rows(size), verbose=0, return_dict=True) == pytest.approx(expected, 1e-4)
    assert model.evaluate(Rows(size), verbose=0)[0] == pytest.approx(expected["loss"], 1e-4)


@pytest.fixture(scope="module")
def model():
    return podrun.keras.distribute(classifier(), micro_batches_per_step=3)


def test_an_instance_loads_only_its_own_items(model):
    dataset = Rows(4)
    model.fit(dataset, verbose=0)
    all_read = job.all_gather_object(dataset.read)
    assert {index for read in all_read for index in read} == set(range(11))
    assert len(dataset.read) < 11 or job.num_instances == 1


def test_a_py_dataset_hears_of_each_epochs_end_and_may_have_a_generator(model):
    training, held_out = Rows(4), Rows(4)
    training.rng = np.random.default_rng(0)
    steps = {"steps_per_epoch": 4, "validation_steps": 4}
    model.fit(training, epochs=2, validation_data=held_out, **steps, **QUIET)
    assert (training.ends, held_out.ends) == (2, 2)
    assert training.read == 2 * list(range(11))


def test_text_goes_through_a_lookup():
    lookup = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
    words = tf.data.Dataset.from_tensor_slices(([["a"], ["b"], ["c"]], Y[:3])).batch(3)
    if keras.config.backend() == "jax":
        words, lookup = words.map(lambda x, y: (lookup(x), y)), layers.Identity()
    dense = [layers.Dense(1, kernel_initializer="ones") for _ in range(2)]
    ours, theirs = (keras.Sequential([lookup, one]) for one in dense)
    podrun.keras.distribute(ours, micro_batch_size=1)
    for one in (ours, theirs):
        one.compile("sgd", "mse")
        one.fit(words, **QUIET)
    assert_alike(ours, theirs)


def test_a_model_that_is_not_distributed_says_so(capsys):
    lone = keras.Sequential([layers.Dense(1)], name="lone")
    lone.compile("sgd", "mse")
    lone.fit(X, Y, 44, **QUIET)
    assert "'lone' trains on this instance alone" in capsys.readouterr().err


def test_steps_and_executions_go_on_through_the_data(model):
    seen, dataset = [], Rows(4)
    watcher = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda step, logs: seen.append(f"{step}("),
        on_train_batch_end=lambda step, logs: seen.append(f"){step}"),
    )
    model.steps_per_execution, before = 2, int(model.optimizer.iterations.numpy())
    model.fit(dataset, epochs=2, steps_per_epoch=3, callbacks=[watcher], **QUIET)
    model.steps_per_execution = 1
    # The data has four steps, so it runs out in the second epoch.
    assert seen == ["0(", ")1", "2(", ")2", "0(", ")0"]
    assert model.optimizer.iterations.numpy() - before == 4


def test_callbacks_decide_alike_and_only_the_first_instance_writes(model, tmp_path, capsys):
    kinds = keras.callbacks
    callbacks = [
        kinds.ReduceLROnPlateau(patience=1, min_delta=9, factor=0.5, verbose=1),
        kinds.EarlyStopping(patience=2, min_delta=9, verbose=1),
        kinds.CSVLogger(tmp_path / "log.csv"),
        kinds.ModelCheckpoint(tmp_path / "model.keras"),
    ]
    capsys.readouterr()
    history = model.fit(X, Y, 4, epochs=9, validation_split=0.25, callbacks=callbacks).history
    model.save_weights(tmp_path / "last.weights.h5")
    keras.saving.save_model(model, tmp_path / "last.keras")
    keras.saving.save_weights(model, tmp_path / "other.weights.h5")
    assert history["learning_rate"] == pytest.approx([0.1, 0.1, 0.05])
    assert job.all_gather_object(history) == [history] * job.num_instances
    assert len(os.listdir(tmp_path)) == 5 * (job.instance == 0)
    assert bool(capsys.readouterr().out) == (job.instance == 0)
    if job.instance == 0:
        loaded = keras.models.load_model(tmp_path / "model.keras")
        assert np.array_equal(loaded.get_weights()[0], model.get_weights()[0])


def test_every_instance_knows_the_best_score_that_the_first_has_saved(model, tmp_path):
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
    history = model.fit(X, Y, 4, epochs=3, validation_split=0.25, callbacks=[saver]).history
    assert saver.best == min(history["val_loss"])
    assert len(os.listdir(tmp_path)) == (job.instance == 0)


def test_one_instance_stops_all(model):
    def stop(step, logs):
        model.stop_training = job.instance == job.num_instances - 1

    before = int(model.optimizer.iterations.numpy())
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    model.fit(X, Y, 4, epochs=3, callbacks=[watcher], verbose=0)
    assert model.optimizer.iterations.numpy() - before == 1


@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight"])
def test_other_reductions_are_those_of_the_whole_batch(reduction):
    loss = keras.losses.BinaryCrossentropy(reduction=reduction)
    ours, theirs = (classifier(loss=loss, run_eagerly=True) for _ in range(2))
    podrun.keras.distribute(ours, micro_batch_size=8)
    for one in (ours, theirs):
        one.fit(X, Y, 22, class_weight={0: 0.2, 1: 3}, **QUIET)
    assert_alike(ours, theirs)


def test_a_masked_loss_is_weighted_by_its_tokens():
    tokens = np.triu(np.random.default_rng(0).integers(1, 5, (6, 6)))[:, ::-1].copy()

    def tagger():
        random.seed(0)
        embedding = layers.Embedding(5, 3, mask_zero=True)
        recurrent = layers.SimpleRNN(5, return_sequences=True)
        recurrent.supports_masking = True
        model = keras.Sequential([keras.Input((None,)), embedding, recurrent])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    ours, theirs = podrun.keras.distribute(tagger(), micro_batch_size=2), tagger()
    for one in (ours, theirs):
        one.fit(((part, part) for part in (tokens, tokens[:, :4])), **QUIET)
    assert get_keras_mask(theirs(tokens)) is not None
    assert_alike(ours, theirs)


def test_an_unbuilt_subclass_with_its_own_loss_and_two_outputs():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__(name="pair")
            self.dense = layers.Dense(2, kernel_initializer="ones", name="both")

        def call(self, x):
            both = self.dense(x["in"])
            self.add_loss(ops.mean(both**2))
            return both[:, :1], both[:, 1:]

        def compute_loss(self, x, y, y_pred, sample_weight, training):
            return 2 * super().compute_loss(x, y, y_pred, sample_weight)

    ours, theirs = podrun.keras.distribute(Pair(), micro_batch_size=11), Pair()
    for one in (ours, theirs):
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(clipnorm=1))
        one.compile(optimizer, ["mse", "mae"])
        one.fit({"in": X}, (Y, Y), 22, **QUIET)
    assert_alike(ours, theirs)


def test_batch_norm_gets_the_mean_of_the_micro_batches():
    model = keras.Sequential([keras.Input((4,)), layers.BatchNormalization(momentum=0.5)])
    model.compile("sgd", "mse")
    podrun.keras.distribute(model, micro_batch_size=11).fit(X, X, 44, **QUIET)
    *_, mean, variance = model.get_weights()
    np.testing.assert_allclose(mean, X.mean(0) / 2, atol=1e-6)
    np.testing.assert_allclose(variance, (1 + X.reshape(4, 11, 4).var(1).mean(0)) / 2, atol=1e-6)


def test_what_cannot_be_reduced_is_refused(model):
    class Own(keras.Model):
        def train_step(self, *arguments):
            raise AssertionError

    class Largest(keras.metrics.Metric):
        def __init__(self):
            super().__init__()
            self.most = self.add_variable((), "zeros", name="most")

        def update_state(self, y, y_pred, sample_weight=None):
            self.most.assign(ops.maximum(self.most, ops.max(y_pred)))

        def result(self):
            return self.most.value

    with pytest.raises(NotImplementedError, match=r"Own has a train_step.*compute_loss"):
        podrun.keras.distribute(Own(), micro_batch_size=2)
    with pytest.raises(NotImplementedError, match="each instance on its own"):
        model.train_on_batch(X, Y)
    other = podrun.keras.distribute(
        classifier(metrics=[Largest()], run_eagerly=True), micro_batch_size=4
    )
    with pytest.raises(NotImplementedError, match="most is not a sum"):
        other.fit(X, Y)
    stranger = keras.random.SeedGenerator(0)
    noise = layers.Lambda(lambda x: keras.random.dropout(x, 0.5, seed=stranger), (4,))
    noisy = podrun.keras.distribute(keras.Sequential([noise]), micro_batch_size=4)
    noisy.compile(loss="mse")
    with pytest.raises(NotImplementedError, match="all steps would draw alike"):
        noisy.evaluate(X, X)
    other.train_step = None
    with pytest.raises(NotImplementedError, match="has a train_step"):
        other.fit(X, Y)


def test_state_outside_the_models_variables_is_refused():
    centre = keras.Variable(0.0, trainable=False, name="centre")

    def centred(y, y_pred):
        centre.assign(0.9 * centre + 0.1 * ops.mean(y_pred))
        return ops.square(y - y_pred + centre)

    class Kept(keras.metrics.Metric):
        count = 0

        def update_state(self, y, y_pred, sample_weight=None):
            self.count += y.shape[0]

        def result(self):
            return self.count

    def fitted(model):
        return podrun.keras.distribute(model, micro_batch_size=11).fit(X, Y, 44, **QUIET)

    with pytest.raises(NotImplementedError, match="centre, which the model does not hold"):
        fitted(classifier(loss=centred, run_eagerly=True))
    with pytest.raises(NotImplementedError, match=r"changes kept.*count, which is no variable"):
        fitted(classifier(metrics=[Kept()], run_eagerly=True))
    with pytest.raises(ValueError, match="inside the function of a micro-batch"):
        fitted(classifier(loss=lambda y, y_pred: job.barrier() or y - y_pred))
    model = classifier(loss=centred, run_eagerly=True)
    model.layers[-1]._tracker.unlock()
    model.layers[-1].centre = centre
    fitted(model)
    assert job.all_gather_object(float(centre.numpy())) == [centre.numpy()] * job.num_instances
    assert centre.numpy() != 0


def test_a_loss_or_a_metric_over_the_whole_batch_is_named(capfd):
    def overlap(y, y_pred):
        return ops.sum(y * y_pred) / ops.sum(y + y_pred)

    def own_mean(y, y_pred):
        return ops.mean(ops.square(y - y_pred))

    for loss, micro, names in [
        ("dice", 44, []),
        (own_mean, 11, ["metric overlap"]),
        ("dice", 11, ["loss dice"]),
    ]:
        model = classifier(loss=loss, metrics=[overlap, own_mean, "mae"])
        podrun.keras.distribute(model, micro_batch_size=micro).fit(X, Y, 44, **QUIET)
        named = re.findall(r"warning: the (\w+ \w+) reduces over", capfd.readouterr().err)
        assert named == names * (job.instance == 0)


def test_an_eager_layer_may_keep_its_output():
    class Keeping(keras.layers.Dense):
        def call(self, inputs):
            self.last = super().call(inputs)
            return self.last

    model = keras.Sequential([keras.Input(X.shape[1:]), Keeping(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    before = model.get_weights()[0]
    podrun.keras.distribute(model, micro_batch_size=22).fit(X, Y, 44, **QUIET)
    assert (model.get_weights()[0] != before).any()


def test_another_back_end_is_refused(model, monkeypatch):
    monkeypatch.setattr("keras.src.backend.config._BACKEND", "torch")
    with pytest.raises(NotImplementedError, match="back end 'torch'; set KERAS_BACKEND"):
        podrun.keras.distribute(model, micro_batch_size=2)


def test_bad_arguments_name_the_fix(model):
    distribute = podrun.keras.distribute
    for error, words, call in [
        (TypeError, "give either", lambda: distribute(model)),
        (ValueError, "micro_batch_size is 0", lambda: distribute(model, micro_batch_size=0)),
        (ValueError, "on_host", lambda: distribute(model, micro_batch_size=1, reduce_metrics="")),
        (TypeError, "keras.Model", lambda: distribute(len, micro_batch_size=1)),
        (TypeError, "whole of an array", lambda: podrun.keras.sharded_by_instance(X)),
        (ValueError, "the same samples", lambda: model.fit(X, Y[1:])),
        (ValueError, "batch a data set", lambda: model.fit(rows(4).unbatch())),
        (ValueError, "give it alone", lambda: model.fit(rows(4), Y)),
        (ValueError, "is empty", lambda: model.fit(rows(4).take(0))),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_step_that_an_audit_repeats_counts_once_in_the_metrics(monkeypatch):
    model = podrun.keras.distribute(with_metrics(), micro_batch_size=4, reduce_metrics="on_host")
    model.optimizer.learning_rate = 0
    unaudited, faults = model.fit(X, Y, 12, **QUIET).history, []
    errors, right = iter([job.instance]), Audit._hash
    monkeypatch.setenv("PODRUN_AUDIT", "1")
    monkeypatch.setattr(Audit, "_hash", lambda *given: right(*given) + next(errors, 0))
    monkeypatch.setattr(ending, "wrong_once", lambda _, fault, subject: faults.append(fault))
    assert model.fit(X, Y, 12, **QUIET).history == unaudited
    assert [one.instance for one in faults] == [1]


def test_a_checkpoint_directory_serves_one_fit(model, tmp_path):
    directory = Path(job.broadcast_object(tmp_path), "saved")
    model.fit(X, Y, 4, callbacks=[podrun.keras.Checkpoints(directory)], verbose=0)
    assert (directory / "step-000000004").is_dir()
    with pytest.raises(ValueError, match="a directory of its own"):
        model.fit(X, Y, 4, callbacks=[podrun.keras.Checkpoints(directory)], verbose=0)


def test_a_resume_keeps_a_callbacks_own_state_and_repeats_no_row(tmp_path):
    class Counting(keras.callbacks.Callback):
        def __init__(self, crash_at):
            self.crash_at = crash_at

        def on_train_begin(self, logs=None):
            self.losses, self.steps = [], 0

        def on_train_batch_end(self, batch, logs=None):
            self.steps += 1 + job.instance
            if len(self.losses) == self.crash_at:
                raise KeyError

        def on_epoch_end(self, epoch, logs=None):
            self.losses.append(logs["loss"])

    def fit(name, crash_at=None):
        keras.utils.set_random_seed(0)
        model = podrun.keras.distribute(classifier(), micro_batches_per_step=3)
        counting, log = Counting(crash_at), directory / f"{name}.csv"
        saving = podrun.keras.Checkpoints(directory / name, every=6)
        callbacks = [counting, keras.callbacks.CSVLogger(log), saving]
        model.fit(X, Y, 4, epochs=4, shuffle=False, callbacks=callbacks, verbose=0)
        return counting.losses, counting.steps, log.read_text()

    directory = Path(job.broadcast_object(tmp_path))
    with pytest.raises(KeyError):
        fit("broken", crash_at=2)
    resumed = fit("broken")
    assert resumed == fit("whole")
    assert (len(resumed[0]), resumed[1]) == (4, 16 * (1 + job.instance))


def test_instances_that_differ_are_an_error(model):
    assert job.num_instances > 1
    with pytest.raises(podrun.MismatchError, match="sharded_by_instance"):
        model.fit(rows(4).skip(job.instance).take(6), **QUIET)
    with pytest.raises(podrun.MismatchError, match="give each instance the whole data"):
        model.fit(X + job.instance, Y, **QUIET)
    by_instance = keras.callbacks.LearningRateScheduler(lambda _: 0.1 + job.instance)
    with pytest.raises(podrun.MismatchError, match="a callback must change"):
        model.fit(X, Y, 4, callbacks=[by_instance], **QUIET)


def test_the_hash_changes_with_a_weight_that_is_not_trained():
    model = keras.Sequential([keras.Input([4]), layers.BatchNormalization()])
    before = podrun.keras.weights_hash(model)
    assert podrun.keras.weights_hash(keras.models.clone_model(model)) == before
    model.layers[0].moving_mean.assign([0, 0, 0, 1e-30])
    assert podrun.keras.weights_hash(model) != before
