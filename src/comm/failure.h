// The error that ends a job's communication.
#pragma once

#include <stdexcept>

namespace isoshard {

// A peer died, stalled or gave up. The connection is of no more use.
class CommunicationFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline constexpr const char* kGroupFailed = "the process group failed: ";
inline constexpr const char* kAfterFailure = "Look for the first error on the other ranks, then restart the job.";

}  // namespace isoshard
