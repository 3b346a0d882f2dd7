"""ResNet-50 v1.5, and the ResNet-8 of He et al. (2016) for small images."""

from collections import OrderedDict
from collections.abc import Callable

from torch import nn
from torchvision.models import resnet50
from torchvision.models.resnet import BasicBlock, Bottleneck, conv1x1, conv3x3


def resnet8(num_classes: int) -> nn.Module:
    def group(inputs: int, outputs: int, stride: int) -> nn.Module:
        shortcut = nn.Sequential(conv1x1(inputs, outputs, stride), nn.BatchNorm2d(outputs))
        return nn.Sequential(BasicBlock(inputs, outputs, stride, shortcut if stride > 1 else None))

    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(conv3x3(3, 16), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
            layer1=group(16, 16, stride=1),
            layer2=group(16, 32, stride=2),
            layer3=group(32, 64, stride=2),
            head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes)),
        )
    )


MODELS: dict[str, Callable[[int], nn.Module]] = {
    "resnet8": resnet8,
    "resnet50": lambda num_classes: resnet50(num_classes=num_classes, zero_init_residual=True),
}


def build(name: str, num_classes: int, bn_momentum: float, is_compiled: bool) -> nn.Module:
    model = MODELS[name](num_classes)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1 - bn_momentum
        # Blocks of one shape share their code, and can be dropped and recomputed one by one.
        if is_compiled and isinstance(module, BasicBlock | Bottleneck):
            module.compile()
    return model
