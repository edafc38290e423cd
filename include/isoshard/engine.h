// The connection between the ranks of one mesh, which units share.
//
// Threading: any thread may call an engine, which serves one at a time. Calls marked "collective" are made by every
// rank, in the same order, so only one thread at a time should make them. When ranks disagree, all of them get an
// `Error` that says how.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "isoshard/counts.h"
#include "isoshard/process_group.h"
#include "isoshard/settings.h"
#include "isoshard/traffic.h"

namespace isoshard {

class Mesh;
class Network;
class Scheduler;

// A tensor on its way to or from another rank, or this one.
struct Delivery {
  int peer;
  at::Tensor tensor;
};

// A cheap handle. Units keep their engine alive.
class Engine {
 public:
  // Collective. With no process group it is one rank.
  explicit Engine(const ProcessGroups& groups = {}, const Settings& settings = Settings::from_environment());

  // For a connection that the library's own tests have made.
  static Engine over(std::unique_ptr<Network> network);

  // Collective. An engine for another mesh that this rank is in, with the same scheduler. A unit can have parameter
  // groups on both, and a model's forward and backward span both.
  Engine on_mesh(const ProcessGroups& groups, const Settings& settings = Settings::from_environment()) const;
  Engine on_mesh(std::unique_ptr<Network> network) const;

  c10::Device device() const;
  int rank() const;
  int ranks() const;
  // Each run of this many neighbours lies on one host.
  int ranks_per_host() const;

  // "shm", "c10d", or "solo" for one rank.
  std::string transport() const;
  Traffic traffic() const;

  // Collective. Returns every rank's message, by rank. `purpose` names the caller, and must be the same everywhere.
  std::vector<std::string> share(const std::string& purpose, const std::string& message) const;

  // Collective. If `step` throws on any rank, this throws an `Error` on all, with the first such rank's message.
  void together(const std::string& purpose, const std::function<void()>& step) const;

  // Collective. Combines what `count` gives on each rank. It fails as `together` does.
  Counts add_up(const std::string& purpose, const std::function<Counts()>& count) const;

  // Collective. The sum of all elements of what `terms` gives on each rank, rounded only at the end. The CPU waits.
  double exact_sum(const std::string& purpose, const std::function<std::vector<at::Tensor>()>& terms) const;

  // Collective. Overwrites the tensors with those of rank `source`.
  void broadcast(const std::string& purpose, const std::vector<at::Tensor>& tensors, int source = 0) const;

  // Collective. The whole of a tensor of `shape`, whose rows each run of `shards` neighbouring ranks holds.
  at::Tensor gather(const at::Tensor& rows, at::IntArrayRef shape, int shards) const;

  // Collective. Sends some tensors and fills others, which are contiguous, in one transfer. Those between two ranks
  // arrive in the order in which they were given. `plan` says in words what all ranks' lists follow from, and if it
  // differs between ranks, all throw.
  void deliver(const std::string& purpose, const std::string& plan, const std::vector<Delivery>& sent,
               const std::vector<Delivery>& received) const;

 private:
  friend class Step;
  friend class Unit;

  Engine(Scheduler& scheduler, std::unique_ptr<Network> network);

  std::shared_ptr<Scheduler> scheduler_;
  std::shared_ptr<Mesh> mesh_;
};

}  // namespace isoshard
