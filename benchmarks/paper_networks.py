"""The networks of the paper's evaluation."""

import torch
import torch.nn.functional as F
from torch import nn


def conv(before, after, kernel, stride=1, padding="same", relu=True):
    kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = tuple(side // 2 for side in kernel) if padding == "same" else 0
    layers = [nn.Conv2d(before, after, kernel, stride, padding, bias=False), nn.BatchNorm2d(after)]
    return nn.Sequential(*layers, *[nn.ReLU(inplace=True)] * relu)


def classifier(features):
    hidden = (
        layer
        for before in (features, 4096)
        for layer in (nn.Linear(before, 4096), nn.ReLU(True), nn.Dropout())
    )
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(4096, 1000))


def pooled_classifier(features):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000))


def alexnet():
    def stage(*arguments, normalized=False, pooled=True):
        extras = [nn.LocalResponseNorm(5)] * normalized + [nn.MaxPool2d(3, 2)] * pooled
        return nn.Sequential(nn.Conv2d(*arguments), nn.ReLU(True), *extras)

    return nn.Sequential(
        stage(3, 96, 11, 4, normalized=True),
        stage(96, 256, 5, 1, 2, normalized=True),
        stage(256, 384, 3, 1, 1, pooled=False),
        stage(384, 384, 3, 1, 1, pooled=False),
        stage(384, 256, 3, 1, 1),
        classifier(9216),
    )


def vgg16():
    stages, before = [], 3
    for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        inputs = [before, *[width] * (count - 1)]
        layers = (layer for each in inputs for layer in (nn.Conv2d(each, width, 3, padding=1), nn.ReLU(True)))
        stages.append(nn.Sequential(*layers, nn.MaxPool2d(2)))
        before = width
    return nn.Sequential(*stages, classifier(25088))


class Bottleneck(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            conv(before, width, 1), conv(width, width, 3, stride), conv(width, 4 * width, 1, relu=False)
        )
        self.shortcut = (
            nn.Identity() if before == 4 * width else conv(before, 4 * width, 1, stride, relu=False)
        )
        # Gradients overflow in a network thousands of layers deep unless each block starts small.
        nn.init.constant_(self.body[-1][1].weight, 0.05)

    def forward(self, hidden):
        return F.relu(self.body(hidden) + self.shortcut(hidden), inplace=True)


def resnet(*counts):
    blocks, before = [], 64
    for width, count in zip((64, 128, 256, 512), counts, strict=True):
        for number in range(count):
            blocks.append(Bottleneck(before, width, 2 if width > 64 and not number else 1))
            before = 4 * width
    return nn.Sequential(
        nn.Sequential(conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)), *blocks, pooled_classifier(2048)
    )


def deep_resnet(depth):
    """The paper grows the third stage. ResNet-2500 has depth 2498."""
    return resnet(6, 32, (depth - 2) // 3 - 44, 6)


class Branches(nn.ModuleList):
    def __init__(self, *branches):
        super().__init__(nn.Sequential(*branch) for branch in branches)

    def forward(self, hidden):
        return torch.cat([branch(hidden) for branch in self], 1)


def inception_v4():
    wide, tall, valid = (1, 7), (7, 1), "valid"

    def average(before, after):
        return [nn.AvgPool2d(3, 1, 1, count_include_pad=False), conv(before, after, 1)]

    def block_a():
        return Branches(
            [conv(384, 96, 1)],
            [conv(384, 64, 1), conv(64, 96, 3)],
            [conv(384, 64, 1), conv(64, 96, 3), conv(96, 96, 3)],
            average(384, 96),
        )

    def block_b():
        return Branches(
            [conv(1024, 384, 1)],
            [conv(1024, 192, 1), conv(192, 224, wide), conv(224, 256, tall)],
            [
                conv(1024, 192, 1),
                conv(192, 192, tall),
                conv(192, 224, wide),
                conv(224, 224, tall),
                conv(224, 256, wide),
            ],
            average(1024, 128),
        )

    def block_c():
        def fork(before):
            return Branches([conv(before, 256, (1, 3))], [conv(before, 256, (3, 1))])

        return Branches(
            [conv(1536, 256, 1)],
            [conv(1536, 384, 1), fork(384)],
            [conv(1536, 384, 1), conv(384, 448, (3, 1)), conv(448, 512, (1, 3)), fork(512)],
            average(1536, 256),
        )

    shrink = [nn.MaxPool2d(3, 2)]
    return nn.Sequential(
        nn.Sequential(conv(3, 32, 3, 2, valid), conv(32, 32, 3, 1, valid), conv(32, 64, 3)),
        Branches(shrink, [conv(64, 96, 3, 2, valid)]),
        Branches(
            [conv(160, 64, 1), conv(64, 96, 3, 1, valid)],
            [conv(160, 64, 1), conv(64, 64, wide), conv(64, 64, tall), conv(64, 96, 3, 1, valid)],
        ),
        Branches([conv(192, 192, 3, 2, valid)], shrink),
        *(block_a() for _ in range(4)),
        Branches(
            [conv(384, 384, 3, 2, valid)],
            [conv(384, 192, 1), conv(192, 224, 3), conv(224, 256, 3, 2, valid)],
            shrink,
        ),
        *(block_b() for _ in range(7)),
        Branches(
            [conv(1024, 192, 1), conv(192, 192, 3, 2, valid)],
            [conv(1024, 256, 1), conv(256, 256, wide), conv(256, 320, tall), conv(320, 320, 3, 2, valid)],
            shrink,
        ),
        *(block_c() for _ in range(3)),
        pooled_classifier(1536),
    )


NETWORKS = {
    "AlexNet": (alexnet, 227),
    "VGG-16": (vgg16, 224),
    "Inception v4": (inception_v4, 299),
    "ResNet-50": (lambda: resnet(3, 4, 6, 3), 224),
    "ResNet-101": (lambda: resnet(3, 4, 23, 3), 224),
    "ResNet-152": (lambda: resnet(3, 8, 36, 3), 224),
}
"""Each one's builder and the side of its images."""
