// `torch::optim::AdamW`, with the same options and state, whose bits do not depend on how shards are cut.
#pragma once

#include <torch/optim/adamw.h>

namespace isoshard {

class AdamW : public torch::optim::AdamW {
 public:
  using torch::optim::AdamW::AdamW;

  at::Tensor step(LossClosure closure = nullptr) override;
};

}  // namespace isoshard
