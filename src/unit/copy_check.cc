#include "unit/copy_check.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/ones.h>

#include <utility>

#include "device/fold.h"

namespace isoshard {
namespace {

void assert_on_device(const at::Tensor& holds, const std::string& unit_name) {
  // CUDA takes a message of up to 254 characters.
  constexpr std::size_t kLongestName = 40;
  at::_assert_async(holds, "isoshard: in unit '" + unit_name.substr(0, kLongestName) +
                               "', a custom kernel or the .data of a view changed a parameter while it was gathered "
                               "or prefetched. Write through the parameter or its own .data.");
}

}  // namespace

void CopyCheck::begin(const Parameters& parameters, bool for_forward) {
  cancel();
  if (for_forward && method_ == Method::Shards) return;
  for (const auto& parameter : parameters) {
    if (parameter->must_keep_writes()) rows_.push_back({.values = parameter->own_rows(parameter->gathered_values())});
  }
  if (!rows_.empty()) fingerprints_ = additive_fingerprints(rows_, rows_.front().values.device());
}

void CopyCheck::end(const std::string& unit_name) {
  const std::vector<TensorPart> rows = std::exchange(rows_, {});
  if (rows.empty()) return;
  assert_on_device(additive_fingerprints(rows, fingerprints_.device()).eq(fingerprints_).all(), unit_name);
}

void CopyCheck::compare_with_shards(const Parameters& parameters, const std::string& unit_name) {
  if (method_ == Method::Hashes) return;
  std::vector<Cast> casts;
  for (const auto& parameter : parameters) {
    if (!parameter->must_keep_writes() || parameter->was_written()) continue;
    casts.push_back({parameter->stored().values, parameter->own_rows(parameter->gathered_values())});
  }
  if (casts.empty()) return;
  if (!is_equal_.defined()) is_equal_ = at::ones({}, casts.front().to.options().dtype(at::kBool));
  compare_casts(casts, is_equal_);
  if (method_ == Method::Shards) return assert_on_device(is_equal_, unit_name);
  // The CPU may wait in a first forward. A unit that changes its own shards there will probably go on doing so.
  method_ = is_equal_.item<bool>() ? Method::Shards : Method::Hashes;
}

}  // namespace isoshard
