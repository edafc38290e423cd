// Finds, on an accelerator, a write to a group's gathered copies or shards that has moved no version counter. The CPU
// cannot learn of one without waiting, so it fails an assertion on the device, as a bad index does.
//
// The cheap way is to compare this rank's rows of each copy with its shard when a forward ends. That also finds a shard
// that changed after its prefetch. Where the shards cannot serve, the rows are hashed before and after.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "isoshard/fingerprint.h"
#include "unit/parameter.h"

namespace isoshard {

class CopyCheck {
 public:
  using Parameters = std::vector<std::shared_ptr<Parameter>>;

  // An offloaded shard would have to be uploaded again, and a script may write to a replicated parameter's `.data`.
  explicit CopyCheck(bool may_compare = false) : method_(may_compare ? Method::Untried : Method::Hashes) {}

  // Call it when a script gets the copies.
  void begin(const Parameters& parameters, bool for_forward);
  // For after a write that was noticed.
  void cancel() { rows_.clear(); }

  // A CUDA graph must capture both `begin` and `end`, or neither.
  void end(const std::string& unit_name);
  // Call it when a forward ends, unless the shards are known to have changed since the gather.
  void compare_with_shards(const Parameters& parameters, const std::string& unit_name);

 private:
  enum class Method : std::uint8_t { Untried, Shards, Hashes };

  Method method_;
  std::vector<TensorPart> rows_;
  at::Tensor fingerprints_;
  at::Tensor is_equal_;  // Never set again, since a failed assertion ends the job.
};

}  // namespace isoshard
