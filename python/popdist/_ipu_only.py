"""The error of the helpers that configured IPU objects."""

_FIXES = {
    "poptorch": "train with podrun.torch.Loader and podrun.torch.Replicas",
    "tensorflow": "call podrun.keras.distribute on the Keras model",
}
_FOR_OTHERS = "sum the gradients with podrun.init().all_reduce or podrun.horovod.allreduce"


def refusal(helper: str) -> NotImplementedError:
    fix = _FIXES.get(helper.partition(".")[0], _FOR_OTHERS)
    return NotImplementedError(
        f"popdist.{helper} configures an IPU, and podrun drives none. The IPU runtime also reduced "
        f"the gradients, so to remove this call is not enough: {fix}, and check the result with "
        "`podrun verify`"
    )
