// The connection between ranks that units share.
//
// Threading: any thread may call an engine, which serves one at a time. Calls marked "collective" are made by every
// rank, in the same order, so only one thread at a time should make them. When ranks disagree, all of them get an
// `Error` that says how.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "isoshard/process_group.h"
#include "isoshard/settings.h"
#include "isoshard/traffic.h"

namespace isoshard {

class Scheduler;

// A cheap handle. Units keep their engine alive.
class Engine {
 public:
  // Collective. With no process group it is one rank.
  explicit Engine(const ProcessGroups& groups = {}, const Settings& settings = Settings::from_environment());

  int rank() const;
  int ranks() const;

  // "shm", "c10d", or "solo" for one rank.
  std::string transport() const;
  Traffic traffic() const;

  // Collective. Returns every rank's message, by rank. `purpose` names the caller, and must be the same everywhere.
  std::vector<std::string> share(const std::string& purpose, const std::string& message) const;

  // Collective. Overwrites the tensors with rank 0's.
  void broadcast(const std::string& purpose, const std::vector<at::Tensor>& tensors) const;

  // Collective. The whole of a tensor of `shape`, whose rows each run of `shards` neighbouring ranks holds.
  at::Tensor gather(const at::Tensor& rows, at::IntArrayRef shape, int shards) const;

 private:
  friend class Unit;

  std::shared_ptr<Scheduler> scheduler_;
};

}  // namespace isoshard
