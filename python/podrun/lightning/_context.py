"""What the loops of one exact trainer share."""

from typing import Any

from podrun._exact.model import ExactModel
from podrun._exact.script_code import is_of_framework
from podrun._exact.sizes import Request, Sizes


class Context:
    def __init__(self, trainer: Any, request: Request) -> None:
        self.trainer, self.request = trainer, request
        self._model: ExactModel | None = None

    @property
    def has_joined(self) -> bool:
        return self._model is not None and self._model.has_joined

    @property
    def sizes(self) -> Sizes:
        """Only once the training has its loader."""
        assert self.request.sizes
        return self.request.sizes

    def model(self) -> ExactModel:
        trainer = self.trainer
        if self._model is None or self._model.model is not trainer.lightning_module:
            owners = {"self": trainer.lightning_module}
            for number, callback in enumerate(trainer.callbacks):
                if not is_of_framework(type(callback)):
                    owners[f"callback {number}"] = callback
            self._model = ExactModel(trainer.lightning_module, owners)
            self._model.follow_optimizers(self._optimizing)
            self._model.follow_trainer(trainer)
        self._model.follow_data_module(trainer.datamodule)
        return self._model

    def _optimizing(self) -> list[object]:
        schedulers = (one.scheduler for one in self.trainer.lr_scheduler_configs)
        return [*self.trainer.optimizers, *schedulers]
