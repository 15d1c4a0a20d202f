"""Architectures of timm and torchvision, with as few blocks as their constructors allow."""

import functools

import timm
import torch
import torchvision
from architecture import BATCH, add
from torch import nn
from torchvision import models
from torchvision.models import detection, segmentation
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

_SIDES = BATCH | {"height": (32, 72, 128), "width": (32, 80, 128)}
_ONE_EACH = {"depths": (1, 1, 1, 1)}


def _images(batch, height=32, width=32):
    return torch.randn(batch, 3, height, width)


for _name, _settings in {
    "test_efficientnet": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "test_convnext": {},
    "test_mambaout": {},
    "pvt_v2_b0": _ONE_EACH | {"embed_dims": (8, 8, 10, 16), "sr_ratios": (2, 2, 1, 1)},
    "res2net50_26w_4s": {"layers": (1, 1, 1, 1), "channels": (16, 16, 16, 16)},
    "resnest14d": {"channels": (16, 16, 16, 16)},
}.items():
    _make = functools.partial(timm.create_model, _name, num_classes=5, **_settings)
    add(_name.removeprefix("test_"), "vision", "timm", _make, _images, _SIDES)
for _name, _make in {
    "poolformer": lambda: timm.models.MetaFormer(num_classes=5, dims=(8, 8, 16, 16), **_ONE_EACH),
    "focalnet": lambda: timm.models.FocalNet(num_classes=5, embed_dim=8, **_ONE_EACH),
}.items():
    add(_name, "vision", "timm", _make, _images, _SIDES)
_TRANSFORMER = {"img_size": 32, "embed_dim": 24, "depth": 1, "patch_size": 8}
for _name, _settings in {
    "eva02_tiny_patch14_224": _TRANSFORMER,
    "cait_xxs24_224": _TRANSFORMER,
    "xcit_nano_12_p16_224": _TRANSFORMER,
}.items():
    _make = functools.partial(timm.create_model, _name, num_classes=5, **_settings)
    add(_name.partition("_")[0], "vision", "timm", _make, _images, BATCH)
_make = functools.partial(timm.models.MlpMixer, 5, 32, patch_size=8, num_blocks=1, embed_dim=16)
add("mlp_mixer", "vision", "timm", _make, _images, BATCH)

for _name, _make in {
    "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], 5),
    "mobilenet_v2": lambda: models.MobileNetV2(5, 0.25, [[1, 16, 1, 1], [4, 24, 2, 2]]),
    "shufflenet_v2": lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 16, 16], 5),
    "densenet": lambda: models.DenseNet(4, (2, 2), 8, num_classes=5),
    "squeezenet": lambda: models.squeezenet1_1(num_classes=5),
    "vgg": lambda: nn.Sequential(
        models.vgg.make_layers([8, "M", 16, "M"], True),
        nn.AdaptiveAvgPool2d(7),
        nn.Flatten(),
        nn.Linear(784, 5),
    ),
}.items():
    add(_name, "vision", "torchvision", _make, _images, _SIDES)
add(
    "r2plus1d",
    "vision",
    "torchvision",
    lambda: nn.Sequential(
        models.video.resnet.Conv2Plus1D(3, 8, 6), nn.MaxPool3d(2), nn.AdaptiveAvgPool3d(1)
    ),
    lambda batch, frames: torch.randn(batch, 3, frames, 16, 16),
    BATCH | {"frames": (2, 4, 16)},
)


def _backbone():
    """Returns a network with 32 output channels and a stride of 8."""
    layers = (torchvision.ops.Conv2dNormActivation(n, 32, stride=2) for n in (3, 32, 32))
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 32
    return backbone


def _features(**names):
    return models._utils.IntermediateLayerGetter(
        _backbone(), {layer: name for name, layer in names.items()}
    )


for _name, _make in {
    "fcn": lambda: segmentation.FCN(_features(out="2"), segmentation.fcn.FCNHead(32, 3)),
    "deeplabv3": lambda: segmentation.DeepLabV3(
        _features(out="2"), segmentation.deeplabv3.DeepLabHead(32, 3, (2,))
    ),
    "lraspp": lambda: segmentation.LRASPP(_features(low="1", high="2"), 32, 32, 3, 8),
}.items():
    add(_name, "segmentation", "torchvision", _make, _images, _SIDES)


def _with_spread_scores(make):
    """Draws larger weights. With the usual ones, scores are nearly equal or all too low."""
    model = make()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return model


def _two_stage(detector, **settings):
    pool = torchvision.ops.MultiScaleRoIAlign(["0"], 3, 2)
    heads = {
        "box_head": detection.faster_rcnn.TwoMLPHead(288, 16),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(16, 3),
    }
    return detector(
        _backbone(),
        min_size=64,
        max_size=64,
        rpn_anchor_generator=_anchors(0.5, 1),
        box_roi_pool=pool,
        rpn_post_nms_top_n_test=20,
        **heads,
        **settings,
    )


def _anchors(*ratios):
    return AnchorGenerator(((16,),), (ratios,))


_ONE_STAGE = {"min_size": 64, "max_size": 64}
for _name, _make in {
    "retinanet": lambda: detection.RetinaNet(
        _backbone(), 3, anchor_generator=_anchors(0.5, 1), **_ONE_STAGE
    ),
    "fcos": lambda: detection.FCOS(_backbone(), 3, anchor_generator=_anchors(1), **_ONE_STAGE),
    "ssd": lambda: detection.ssd.SSD(_backbone_of_ssd(), DefaultBoxGenerator([[2]]), (64, 64), 3),
    "faster_rcnn": lambda: _two_stage(detection.FasterRCNN),
    "mask_rcnn": lambda: _two_stage(
        detection.MaskRCNN,
        mask_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(32, [8], 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(8, 8, 3),
    ),
}.items():
    _make = functools.partial(_with_spread_scores, _make)
    add(_name, "detection", "torchvision", _make, lambda: ([torch.rand(3, 48, 60)],), {})


def _backbone_of_ssd():
    backbone = _backbone()
    backbone.out_channels = [32]
    return backbone
