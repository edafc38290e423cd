// One rank's connection to the other ranks of a mesh: a control channel, and a communicator for each way of grouping.
//
//   HSDP on 2 x 3 ranks:   0 1 2     a row is `shards(3)`: it gathers, and exchanges gradients
//                          3 4 5     a column is `replicas(3)`: it carries the sum between rows
//
// A host is a run of neighbours too. If hosts differ in size, the longest runs that lie within all of them count.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "comm/communicator.h"
#include "comm/control.h"
#include "comm/roll_call.h"
#include "device/buffer_pool.h"
#include "isoshard/process_group.h"
#include "isoshard/settings.h"

namespace isoshard {

enum class Medium : std::uint8_t { Solo, SharedMemory, ProcessGroup, DryRun };

class Network {
 public:
  struct Parts {
    Medium medium = Medium::Solo;
    Settings settings;  // As all ranks have agreed on them.
    c10::Device device = c10::kCPU;
    std::shared_ptr<Meter> meter;
    std::unique_ptr<Control> control;
    std::unique_ptr<Communicator> world;
    // The process group's, if `world` goes round it. A rank that gives up must end the script's own waits on it too.
    std::unique_ptr<Communicator> bypassed;
    RollCall roll_call;
    int ranks_per_host = 1;
    // Set if there are several hosts, and the ranks of each share memory.
    std::unique_ptr<Communicator> host_memory;
    // `settings.check_interrupt` also calls this.
    std::shared_ptr<std::function<void()>> during_long_wait = std::make_shared<std::function<void()>>();
  };

  explicit Network(Parts parts);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network() { meter().second_levels.clear(); }

  int rank() const { return parts_.world->rank(); }
  int ranks() const { return parts_.world->ranks(); }
  int ranks_per_host() const { return parts_.ranks_per_host; }
  bool hosts_share_memory() const { return parts_.host_memory != nullptr; }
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
  // The same ranks as those two, for gathers that cross each link once.
  Communicator& gathering_shards(int count) { return in_two_levels(count, 1, /*may_use_ring=*/true); }
  Communicator& gathering_replicas(int shards) {
    return in_two_levels(ranks() / shards, shards, /*may_use_ring=*/false);
  }

  Meter& meter() const { return *parts_.meter; }
  std::shared_ptr<const Meter> shared_meter() const { return parts_.meter; }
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
  Communicator& in_two_levels(int count, int stride, bool may_use_ring);

  Parts parts_;
  // By count and stride.
  std::map<std::pair<int, int>, std::unique_ptr<Communicator>> subgroups_;
  std::map<std::pair<int, int>, std::unique_ptr<Communicator>> two_levels_;
  BufferPool gathered_copies_;
};

// Of `count` ranks that are `stride` apart, how many lie on one host.
int count_on_one_host(int count, int stride, int ranks_per_host);

// NCCL's ring crosses each boundary between hosts once too, and keeps the links within and between them busy together.
// So GPUs gather parameters in one level, until the ring's hops cost more than that gains. Between two hosts it sends
// nearly twice the bytes, which for replicas' gradients would be most of a step's traffic.
inline constexpr int kFewestGpusInTwoLevels = 256;

// From each rank's name for its host: the longest runs of neighbours into which every host divides.
int ranks_per_host_among(const std::vector<std::uint64_t>& hosts);

// Makes `check_interrupt` call `during_long_wait`. Channels copy the settings, so this comes before them.
Network::Parts begin_network(Medium medium, Settings settings, c10::Device device);

// Chooses a transport. All ranks call this together, and all get the same choice or the same error.
std::unique_ptr<Network> connect(const ProcessGroups& groups, const Settings& settings);

}  // namespace isoshard
