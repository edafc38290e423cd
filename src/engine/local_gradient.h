// One rank's gradient for one parameter, between autograd and the exchange: rule 1 of docs/numerics.md.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

namespace isoshard {

class LocalGradient {
 public:
  enum class Source : std::uint8_t {
    Lookups,   // The fp32 sum over embedding lookups.
    Gathered,  // Every other use of the gathered parameter.
    Stored,    // Uses of a replicated parameter outside its unit's forward.
  };

  void add(Source source, const at::Tensor& gradient);
  bool is_empty() const;
  bool is_from_lookups_alone() const;

  // Carries this backward's gradient over to a later exchange.
  void keep();

  // Forgets this backward's gradient, but not what was kept.
  void discard() { parts_ = {}; }

  // Everything so far, contiguous, in the dtype that autograd gave it unless parts had to be added.
  at::Tensor take();

 private:
  std::array<at::Tensor, 3> parts_;
  at::Tensor kept_;
};

}  // namespace isoshard
