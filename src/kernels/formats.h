// How memory and an update are described to a kernel, on the CPU or on a GPU.
// NVRTC compiles this too, so it includes nothing.
#pragma once

namespace isoshard::kernels {

enum class Format : unsigned char { Float32, BFloat16, Float16 };

struct Input {
  const void* data = nullptr;
  Format format = Format::Float32;
};

struct Output {
  void* data = nullptr;
  Format format = Format::Float32;
};

struct AdamFactors {
  float gradient_scale;  // The product is rounded to the gradient's format, as if it had been stored.
  float decay;           // 1 - lr * weight_decay
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float root_correction;  // 1 / sqrt(1 - beta2^step)
  float epsilon;
  float step_size;  // lr / (1 - beta1^step)
};

// As in `torch.nn.utils.clip_grad_norm_`. It is NaN if the norm is.
constexpr double clipping_scale(double max_norm, double norm) {
  const double scale = max_norm / (norm + 1e-6);
  return scale >= 1 ? 1 : scale;
}

// An exact sum is one fixed-point number in base 2^32, lowest digit first, starting at 2^-1074. Two counts follow it:
// of terms that were infinite upwards, and downwards. NaN counts as both.
inline constexpr int kDigitBits = 32;
inline constexpr long long kDigitMask = 0xffffffff;
inline constexpr int kLowestExponent = -1074;
inline constexpr int kDigits = 68;
inline constexpr int kInfiniteUp = kDigits;
inline constexpr int kInfiniteDown = kDigits + 1;
inline constexpr int kSumIntegers = kDigits + 2;

}  // namespace isoshard::kernels
