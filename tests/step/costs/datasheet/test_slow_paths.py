import torch
from torch import nn

import runcast


class SelfAttention(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


def seconds(module, x):
    return runcast.predict(runcast.profile(module, (x,), weight_free=True), on="rtx-4090").seconds


def test_attention_that_lacks_four_axes_misses_the_fused_kernel():
    x = torch.empty(64, 8, 1024, 64, dtype=torch.float16, device="meta")
    assert seconds(SelfAttention(), x.flatten(0, 1)) > 3 * seconds(SelfAttention(), x)


def test_bilinear_upsampling_of_many_small_planes_is_slow():
    upsample = nn.Upsample(scale_factor=2, mode="bilinear")
    small, large = torch.empty(256, 1024, 8, 8, device="meta"), torch.empty(16, 16, 256, 256, device="meta")
    assert seconds(upsample, small) > 10 * seconds(upsample, large)


def test_a_batch_norm_over_two_axes_costs_about_as_much_as_over_four():
    rows, images = torch.empty(256 * 196, 256, device="meta"), torch.empty(256, 256, 14, 14, device="meta")
    assert seconds(nn.BatchNorm1d(256), rows) < 1.3 * seconds(nn.BatchNorm2d(256), images)


def test_a_depthwise_window_that_cudnn_is_not_given_costs_more_for_each_tap():
    x = torch.empty(256, 256, 32, 32, dtype=torch.float16, device="meta")
    five, seven = (nn.Conv2d(256, 256, size, padding="same", groups=256, bias=False).half() for size in (5, 7))
    assert seconds(seven, x) / 49 > 1.5 * seconds(five, x) / 25


def test_batch_statistics_over_few_channels_leave_multiprocessors_idle():
    def training(channels):
        x = torch.empty(4096 // channels, channels, 112, 112, device="meta")
        return runcast.predict(runcast.profile(nn.BatchNorm2d(channels), (x,), mode="train"), on="rtx-4090").seconds

    assert training(8) > 2 * training(512)


def test_a_weight_that_a_whole_batch_shares_is_read_once():
    class Product(nn.Module):
        def forward(self, x):
            return torch.bmm(x, self.weight.expand(len(x), -1, -1))

    x, shared, own = torch.empty(512, 8, 512, device="meta").half(), Product(), Product()
    shared.weight, own.weight = (torch.empty(count, 512, 1024, device="meta").half() for count in (1, 512))
    assert seconds(shared, x) < seconds(own, x) / 2
