// One rank's connection to the other ranks of a mesh: a control channel, and a communicator for each way of grouping.
//
//   HSDP on 2 x 3 ranks:   0 1 2     a row is `shards(3)`: it gathers, and exchanges gradients
//                          3 4 5     a column is `replicas(3)`: it carries the sum between rows
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "comm/communicator.h"
#include "comm/control.h"
#include "comm/roll_call.h"
#include "isoshard/settings.h"

namespace isoshard {

enum class Medium : std::uint8_t { Solo, SharedMemory, ProcessGroup, Local, DryRun };

class Network {
 public:
  struct Parts {
    Medium medium = Medium::Solo;
    Settings settings;  // As all ranks have agreed on them.
    c10::Device device = c10::kCPU;
    std::shared_ptr<Meter> meter;
    std::unique_ptr<Control> control;
    std::unique_ptr<Communicator> world;
    RollCall roll_call;
    Members host;
    // `settings.check_interrupt` also calls this.
    std::shared_ptr<std::function<void()>> during_long_wait = std::make_shared<std::function<void()>>();
  };

  explicit Network(Parts parts) : parts_(std::move(parts)) {}

  int rank() const { return parts_.world->rank(); }
  int ranks() const { return parts_.world->ranks(); }
  c10::Device device() const { return parts_.device; }
  const char* transport() const;

  // Whether transfers make progress while this rank computes, so that starting them early pays.
  bool works_in_background() const { return parts_.medium != Medium::Solo && parts_.medium != Medium::SharedMemory; }
  // Nothing that arrives means anything.
  bool is_dry_run() const { return parts_.medium == Medium::DryRun; }
  // Whether the user has asked for the back end's own sum.
  bool sums_natively() const { return parts_.settings.native_reduction && ranks() > 1; }
  // A size that all ranks go by, after `Settings::threshold_divisor`.
  std::int64_t threshold(std::int64_t usual) const;

  // One round on the control channel.
  Bundle share(std::string message, Tally tally = {});
  Control& control() const { return *parts_.control; }
  const RollCall& roll_call() const { return parts_.roll_call; }

  // The first call for a grouping is collective.
  Communicator& world() const { return *parts_.world; }
  Communicator& shards(int count) { return strided(count, 1); }
  Communicator& replicas(int shards) { return strided(ranks() / shards, shards); }
  Communicator& host();

  Meter& meter() const { return *parts_.meter; }
  Traffic traffic() const;
  // Equal on two ranks only if they have made the same calls, and are in the same one or in none.
  std::string place() const;

  // It runs now and then while this rank waits on the CPU.
  void during_long_waits(std::function<void()> action) const { *parts_.during_long_wait = std::move(action); }
  const Settings& settings() const { return parts_.settings; }

  // As `Control::give_up`, for every channel.
  std::string give_up(bool is_own_fault) noexcept;

 private:
  Communicator& strided(int count, int stride);

  Parts parts_;
  std::map<std::pair<int, int>, std::unique_ptr<Communicator>> subgroups_;  // By count and stride. A host has none.
};

// Makes `check_interrupt` call `during_long_wait`. Channels copy the settings, so this comes before them.
Network::Parts begin_network(Medium medium, Settings settings, c10::Device device);

}  // namespace isoshard
