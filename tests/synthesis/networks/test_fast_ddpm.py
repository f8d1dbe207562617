import pytest
import torch
from diffusers import DDIMScheduler

from opentps_stfrue.synthesis.networks.fast_ddpm import sample_ddim, select_time_steps


@pytest.mark.parametrize("step_count", [10, 40])
@torch.no_grad()
def test_sample_ddim_matches_diffusers(step_count):
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(1, 1, 3, padding=1)
    initial_noise = torch.randn(2, 1, 8, 8)
    scheduler = DDIMScheduler(1000, 1e-4, 0.02, "linear", clip_sample=False, timestep_spacing="trailing")
    scheduler.set_timesteps(step_count)

    def predict_noise(noisy, time_step):
        noise_scale = (1 - scheduler.alphas_cumprod[time_step]).sqrt()
        return noisy * noise_scale + 0.1 * torch.tanh(convolution(noisy) + time_step / 500)

    expected = initial_noise
    for time_step in scheduler.timesteps:
        expected = scheduler.step(predict_noise(expected, time_step), time_step, expected, eta=0).prev_sample
    time_steps = select_time_steps(step_count)
    assert time_steps == scheduler.timesteps.tolist()
    torch.testing.assert_close(sample_ddim(predict_noise, initial_noise, time_steps), expected, atol=1e-4, rtol=1e-3)
