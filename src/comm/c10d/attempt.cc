#include "isoshard/attempt.h"

#include <c10/util/StringUtil.h>

#include <chrono>
#include <random>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>

#include "isoshard/error.h"

namespace isoshard {

// Each of torchrun's agents counts restarts differently. So rank 0 draws a name, and confirms it to each rank under a
// name that that rank has drawn. No earlier attempt can have left such an answer.
std::string name_of_this_attempt(c10d::Store& store, int rank, int ranks) {
  constexpr std::chrono::milliseconds kPause(20);
  const std::string latest = "isoshard/attempt";
  std::random_device source;
  std::string own = c10::str("isoshard/", source(), "-", source());
  if (rank == 0) {
    store.set(latest, own);
    for (int peer = 1; peer < ranks; ++peer) store.set(store.get_to_str(c10::str(own, "/asks/", peer)), own);
    return own;
  }
  const auto deadline = std::chrono::steady_clock::now() + store.getTimeout();
  for (std::string asked; !store.check({own}); std::this_thread::sleep_for(kPause)) {
    if (std::chrono::steady_clock::now() > deadline) throw Error("rank 0 did not answer. Look for its error.");
    if (const std::string name = store.get_to_str(latest); name != std::exchange(asked, name)) {
      store.set(c10::str(name, "/asks/", rank), own);
    }
  }
  return store.get_to_str(own);
}

}  // namespace isoshard
