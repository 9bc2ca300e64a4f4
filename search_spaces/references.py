"""The hand-made networks that the papers compare with, adapted to small images.

The first layer takes the blueprint's stride and nothing pools after it. A stride of 4 gives the
ResNets their ImageNet stem. Every residual branch can be skipped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fpbetter.blocks import SkippableBlock
from search_spaces.blueprint import Blueprint
from search_spaces.operations import conv_bn
from search_spaces.skeleton import GlobalPool


def _from_torchvision(name: str, blueprint: Blueprint) -> Any:
    from torchvision.models import get_model  # slow to import

    return get_model(name, num_classes=blueprint.classes)


def _first_conv(blueprint: Blueprint, width: int) -> nn.Module:
    return nn.Conv2d(blueprint.image_channels, width, 3, blueprint.stem_stride, 1, bias=False)


def _round_pooling_up(model: nn.Module) -> nn.Module:
    """So that it takes images of any size."""
    for module in model.modules():
        if isinstance(module, nn.MaxPool2d | nn.AvgPool2d):
            module.ceil_mode = True
    return model


def _resnet(name: str, blueprint: Blueprint) -> nn.Module:
    model = _from_torchvision(name, blueprint)
    stem = [_first_conv(blueprint, 64), model.bn1, model.relu]
    if blueprint.stem_stride == 4:
        stem = [*conv_bn(blueprint.image_channels, 64, 7, 2), model.relu, model.maxpool]
    blocks = []
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        layers = [block.conv1, block.bn1, nn.ReLU(inplace=True), block.conv2, block.bn2]
        if hasattr(block, "conv3"):
            layers += [nn.ReLU(inplace=True), block.conv3, block.bn3]
        residual = SkippableBlock(nn.Sequential(*layers), block.downsample)
        blocks.append(nn.Sequential(residual, nn.ReLU()))
    return nn.Sequential(*stem, *blocks, model.avgpool, nn.Flatten(), model.fc)


def _preactivated(
    stem: int, widths: tuple[int, ...], depth: int, blueprint: Blueprint
) -> nn.Module:
    """torchvision has neither PreActResNet nor the wide ResNets made for CIFAR."""

    def activation(width: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]

    layers, width = [_first_conv(blueprint, stem)], stem
    for stage, wider in enumerate(widths):
        for place in range(depth):
            stride = 2 if stage and not place else 1
            first = nn.Conv2d(width, wider, 3, stride, 1, bias=False)
            branch = [first, *activation(wider), nn.Conv2d(wider, wider, 3, 1, 1, bias=False)]
            if width == wider:
                layers.append(SkippableBlock(nn.Sequential(*activation(width), *branch)))
            else:
                projection = nn.Conv2d(width, wider, 1, stride, bias=False)
                layers += [*activation(width), SkippableBlock(nn.Sequential(*branch), projection)]
            width = wider
    return nn.Sequential(
        *layers, *activation(width), GlobalPool(), nn.Linear(width, blueprint.classes)
    )


def _vgg(name: str, blueprint: Blueprint) -> nn.Module:
    """With one linear layer, in place of ImageNet's three."""
    from torchvision.models import vgg

    layers = vgg.make_layers(vgg.cfgs[name], batch_norm=True)
    layers[0] = _first_conv(blueprint, 64)
    return _round_pooling_up(
        nn.Sequential(*layers, GlobalPool(), nn.Linear(512, blueprint.classes))
    )


def _densenet(blueprint: Blueprint) -> nn.Module:
    model = _from_torchvision("densenet121", blueprint)
    model.features.conv0, model.features.pool0 = _first_conv(blueprint, 64), nn.Identity()
    return _round_pooling_up(model)


def _mobilenet(blueprint: Blueprint) -> nn.Module:
    model = _from_torchvision("mobilenet_v2", blueprint)
    model.features[0][0] = _first_conv(blueprint, 32)
    model.features[2].conv[1][0].stride = (1, 1)
    for place, block in enumerate(model.features):
        if getattr(block, "use_res_connect", False):
            model.features[place] = SkippableBlock(block.conv)
    return nn.Sequential(model.features, GlobalPool(), model.classifier)


def _shufflenet(width: str, blueprint: Blueprint) -> nn.Module:
    model = _from_torchvision(f"shufflenet_v2_x{width}", blueprint)
    model.conv1[0] = _first_conv(blueprint, 24)
    stages = (model.conv1, model.stage2, model.stage3, model.stage4, model.conv5)
    return nn.Sequential(*stages, GlobalPool(), model.fc)


REFERENCE_NETWORKS: dict[str, Callable[[Blueprint], nn.Module]] = {
    "VGG-11": partial(_vgg, "A"),
    "VGG-13": partial(_vgg, "B"),
    **{f"ResNet-{n}": partial(_resnet, f"resnet{n}") for n in (18, 34, 50, 101, 152)},
    "WRN-34-10": partial(_preactivated, 16, (160, 320, 640), 5),
    **{f"WRN-{n}-2": partial(_resnet, f"wide_resnet{n}_2") for n in (50, 101)},
    "ResNeXt-50": partial(_resnet, "resnext50_32x4d"),
    "PreActResNet-18": partial(_preactivated, 64, (64, 128, 256, 512), 2),
    "DenseNet-121": _densenet,
    "MobileNet-V2": _mobilenet,
    **{
        f"ShuffleNet-V2-x{width:g}": partial(_shufflenet, f"{width:.1f}".replace(".", "_"))
        for width in (0.5, 1, 1.5, 2)
    },
    "VGG-19-BN": partial(_vgg, "E"),
}
# MORAS takes f2's means and deviations from these 18; the other is its transfer attack's source.
CALIBRATION_NETWORKS = tuple(name for name in REFERENCE_NETWORKS if name != "VGG-19-BN")
ALIASES = {"WRN-34": "WRN-34-10", "VGG-19": "VGG-19-BN"}


def is_residual(name: str) -> bool:
    return not name.startswith(("VGG", "DenseNet", "ShuffleNet"))
