// Tells one start of a job's ranks from the starts before it.
#pragma once

#include <string>

namespace c10d {
class Store;
}

namespace isoshard {

// Collective. torchrun keeps its store across restarts, so a rank could find a dead rank's address there. This gives
// all ranks a prefix for their keys that no earlier attempt has used. It waits for as long as the store's timeout.
std::string name_of_this_attempt(c10d::Store& store, int rank, int ranks);

}  // namespace isoshard
