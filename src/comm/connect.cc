#include <ATen/core/functional.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <random>

#include "comm/c10d/process_group.h"
#include "comm/network.h"
#include "comm/shm/segment.h"
#include "comm/shm/shm_communicator.h"
#include "comm/tcp/sockets.h"
#include "comm/wire.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

// What each rank says first, through the process group.
struct Introduction {
  std::uint64_t machine = 0;
  std::uint64_t host = 0;  // The machine, unless the user has named it.
  std::uint64_t token = 0;
  std::int64_t threshold_divisor = 1;
  TransportKind transport = TransportKind::Auto;
  bool poison = false;
  bool native_reduction = false;
  bool may_use_sockets = false;  // For tensors.
};

template <typename Record>
std::vector<Record> gather_from_all(const ProcessGroups& groups, const Settings& settings, const Record& own) {
  const std::string bytes = std::string(reinterpret_cast<const char*>(&own), sizeof(own)) + '\0';
  const std::string all = c10d_calls::gather_records(groups, settings, bytes);
  std::vector<Record> records(all.size() / bytes.size());
  for (std::size_t rank = 0; rank < records.size(); ++rank) {
    std::memcpy(&records[rank], all.data() + rank * bytes.size(), sizeof(Record));
  }
  return records;
}

// A rank that names a transport decides for those that say `auto`.
Settings agree_on(Settings settings, const std::vector<Introduction>& ranks) {
  std::optional<std::size_t> decider;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    settings.poison_released_memory = settings.poison_released_memory || ranks[rank].poison;
    settings.threshold_divisor = std::max(settings.threshold_divisor, ranks[rank].threshold_divisor);
    if (ranks[rank].native_reduction != ranks[0].native_reduction) {
      throw Error("ISOSHARD_REDUCTION differs between rank 0 and rank ", rank, ". Set it alike on every rank.");
    }
    if (ranks[rank].transport == TransportKind::Auto) continue;
    if (decider && ranks[rank].transport != settings.transport) {
      const auto name = [&](std::size_t r) {
        return ranks[r].transport == TransportKind::SharedMemory ? "shm" : "c10d";
      };
      throw Error("ISOSHARD_TRANSPORT is ", name(*decider), " on rank ", *decider, " and ", name(rank), " on rank ",
                  rank, ". Set it to the same value on every rank.");
    }
    decider = rank;
    settings.transport = ranks[rank].transport;
  }
  if (settings.native_reduction && settings.transport == TransportKind::SharedMemory) {
    throw Error(
        "ISOSHARD_REDUCTION is native, which needs the process group, and ISOSHARD_TRANSPORT is shm. Unset one.");
  }
  return settings;
}

std::map<int, Descriptor> dial(const std::vector<int>& peers, const ProcessGroups& groups, const Settings& settings,
                               bool is_on_one_host) {
  const tcp::Listener listener(is_on_one_host);
  const std::vector<tcp::Endpoint> endpoints = gather_from_all(groups, settings, listener.endpoint());
  return listener.connect(c10d_calls::rank(*groups.data), peers, endpoints, settings);
}

void move_to_sockets(const ProcessGroups& groups, Network::Parts& parts, bool is_on_one_host) {
  const int rank = parts.control->rank();
  const auto dial_neighbours = [&](int count) {
    std::vector<int> peers(count);
    std::iota(peers.begin(), peers.end(), rank - rank % count);
    std::erase(peers, rank);
    return dial(peers, groups, parts.settings, is_on_one_host);
  };
  auto to_all = dial_neighbours(parts.control->ranks());
  const bool has_second_levels = parts.ranks_per_host < parts.control->ranks() && !parts.host_memory;
  auto within_host = dial_neighbours(has_second_levels ? parts.ranks_per_host : 1);
  parts.bypassed = std::exchange(parts.world, tcp::make_communicator(rank, std::move(to_all), std::move(within_host),
                                                                     parts.meter, parts.settings));
}

// Among the ranks of each host. Throws an `Error` on all ranks if any cannot share the memory.
shm::Channels share_memory(const Network::Parts& parts) {
  if (!parts.device.is_cpu()) throw Error("the ranks compute on ", parts.device.str());
  Control& control = *parts.control;
  const int place = control.rank() % parts.ranks_per_host;
  const int leader = control.rank() - place;
  const bool leads = place == 0;
  const auto together = [&](const std::function<void()>& step) {
    const std::string failure = failure_of(step);
    const std::string own = failure.empty() ? "" : c10::str("rank ", control.rank(), " could not ", failure);
    throw_first_failure(control.share(own).messages);
  };
  Descriptor file;
  std::optional<shm::DescriptorSender> sender;
  std::optional<shm::DescriptorReceiver> receiver;
  shm::Channels channels;
  together([&] {
    if (!leads) return;
    file = shm::Segment::create_file();
    sender.emplace(parts.ranks_per_host);
  });
  const std::string address = control.share(leads ? sender->address() : "").messages[leader];
  together([&] {
    if (!leads) receiver.emplace(address);
  });
  together([&] {
    if (leads) sender->send(file);
  });
  together([&] {
    const auto segment = std::make_shared<shm::Segment>(leads ? std::move(file) : receiver->receive(), place);
    channels = shm::open_channels(segment, place, parts.ranks_per_host, parts.meter, parts.settings, leader);
  });
  return channels;
}

void move_to_shared_memory_if_chosen(Network::Parts& parts) {
  if (parts.settings.transport == TransportKind::ProcessGroup || parts.settings.native_reduction) return;
  try {
    const bool has_one_host = parts.ranks_per_host == parts.control->ranks();
    if (!has_one_host && parts.settings.transport == TransportKind::SharedMemory) throw Error("they are on several");
    if (!has_one_host) {
      if (parts.ranks_per_host > 1) parts.host_memory = share_memory(parts).world;
      return;
    }
    shm::Channels channels = share_memory(parts);
    parts.medium = Medium::SharedMemory;
    parts.control = std::move(channels.control);
    parts.world = std::move(channels.world);
  } catch (const Error& obstacle) {
    if (parts.settings.transport == TransportKind::Auto) return;
    throw Error("ISOSHARD_TRANSPORT is shm, which needs CPU ranks on one host, but ", cause_of(obstacle),
                ". Set it to auto or c10d.");
  }
}

void meet_the_others(const ProcessGroups& groups, Network::Parts& parts) {
  std::random_device entropy;
  const Settings& own = parts.settings;
  const std::uint64_t machine = tcp::host_identity();
  const Introduction introduction{
      .machine = machine,
      .host = own.host.empty() ? machine : std::hash<std::string>()(own.host),
      .token = std::uniform_int_distribution<std::uint64_t>()(entropy),
      .threshold_divisor = own.threshold_divisor,
      .transport = own.transport,
      .poison = own.poison_released_memory,
      .native_reduction = own.native_reduction,
      .may_use_sockets = parts.device.is_cpu() && !own.native_reduction && c10d_calls::is_plain_gloo(*groups.data)};
  const std::vector<Introduction> all = gather_from_all(groups, own, introduction);
  parts.settings = agree_on(own, all);
  parts.ranks_per_host = ranks_per_host_among(c10::fmap(all, [](const Introduction& each) { return each.host; }));
  // With no groups of their own, both levels would run among all ranks, which is slower than one.
  if (!groups.subgroup && parts.ranks_per_host < std::ssize(all)) parts.ranks_per_host = 1;
  parts.roll_call = RollCall(c10d_calls::counters_of(*groups.data), static_cast<int>(all.size()), all.front().token);
  const auto is_here = [&](const Introduction& other) { return other.machine == machine; };
  const bool is_on_one_host = std::ranges::all_of(all, is_here);
  const int rank = c10d_calls::rank(*groups.data);
  const int ranks = c10d_calls::ranks(*groups.data);
  auto sockets = dial(butterfly_peers(rank, ranks), groups, parts.settings, is_on_one_host);
  parts.control = make_butterfly(rank, ranks, tcp::make_links(rank, std::move(sockets), parts.settings));
  move_to_shared_memory_if_chosen(parts);
  // Each mesh takes a socket for each rank, beside Gloo's own, and a process may have as few as 1,024.
  constexpr int kMostRanksOnSockets = 128;
  if (parts.medium == Medium::ProcessGroup && ranks <= kMostRanksOnSockets &&
      std::ranges::all_of(all, &Introduction::may_use_sockets)) {
    move_to_sockets(groups, parts, is_on_one_host);
  }
}

}  // namespace

std::unique_ptr<Network> connect(const ProcessGroups& groups, const Settings& settings) {
  const int ranks = groups.data ? c10d_calls::ranks(*groups.data) : 1;
  Network::Parts parts = begin_network(ranks == 1 ? Medium::Solo : Medium::ProcessGroup, settings, groups.device);
  if (ranks == 1) {
    parts.world = make_solo_communicator(parts.meter);
    parts.control = make_butterfly(0, 1, nullptr);
    return std::make_unique<Network>(std::move(parts));
  }
  const int rank = c10d_calls::rank(*groups.data);
  parts.world =
      make_communicator_over(c10d_calls::collectives_of(groups, parts.settings), rank, ranks, parts.meter, settings);
  if (c10d_calls::is_fake(*groups.data)) {
    parts.medium = Medium::DryRun;
    parts.control = make_butterfly(rank, ranks, nullptr);
    return std::make_unique<Network>(std::move(parts));
  }
  const auto give_up = [&](bool is_own_fault) {
    parts.world->give_up();
    return parts.control ? parts.control->give_up(is_own_fault) : "";
  };
  try {
    meet_the_others(groups, parts);
  } catch (const Error&) {
    throw;  // Every rank has it, and the group is sound.
  } catch (const CommunicationFailure& failure) {
    throw Error("while rank ", rank, " was connecting to the others: ", give_up(/*is_own_fault=*/false), failure.what(),
                ". ", kAfterFailure);
  } catch (...) {
    give_up(/*is_own_fault=*/true);
    throw;
  }
  return std::make_unique<Network>(std::move(parts));
}

}  // namespace isoshard
