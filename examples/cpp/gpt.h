// A small GPT over bytes. Only the lines that mention `wrap` differ from a model for one process.
#pragma once

#include <isoshard/isoshard.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

inline constexpr std::int64_t kBytes = 256;
inline constexpr std::int64_t kContext = 32;
inline constexpr std::int64_t kWidth = 48;
inline constexpr std::int64_t kHeads = 4;
inline constexpr int kLayers = 2;

inline torch::Tensor normalised(const torch::Tensor& x) { return torch::rms_norm(x, {kWidth}); }

struct BlockImpl : torch::nn::Module {
  torch::nn::Linear attend = register_module("attend", torch::nn::Linear(kWidth, 3 * kWidth));
  torch::nn::Linear mix = register_module("mix", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 4 * kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(4 * kWidth, kWidth));

  torch::Tensor forward(torch::Tensor x) {
    const auto heads = attend(normalised(x)).unflatten(-1, {3, kHeads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const auto seen = torch::scaled_dot_product_attention(heads[0], heads[1], heads[2], {}, 0, /*is_causal=*/true);
    x = x + mix(seen.transpose(1, 2).flatten(2));
    return x + torch::dropout(down(torch::gelu(up(normalised(x)))), 0.1, is_training());
  }
};
TORCH_MODULE(Block);

struct GptImpl : torch::nn::Module {
  torch::nn::Embedding tokens = register_module("tokens", torch::nn::Embedding(kBytes, kWidth));
  torch::Tensor positions = register_parameter("positions", torch::randn({kContext, kWidth}) / 2);
  torch::nn::Sequential blocks = register_module("blocks", torch::nn::Sequential());
  torch::nn::Linear output = register_module("output", torch::nn::Linear(kWidth, kBytes));

  // Each block is sharded as soon as it is made, so no rank ever holds the whole model.
  template <typename Wrap>
  explicit GptImpl(const Wrap& wrap) {
    for (int layer = 0; layer < kLayers; ++layer) blocks->push_back(wrap(Block()));
  }

  torch::Tensor forward(const torch::Tensor& bytes) {
    return output(normalised(blocks->forward(tokens(bytes) + positions.slice(0, 0, bytes.size(1)))));
  }
};
