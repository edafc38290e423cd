#include "comm/connect.h"

#include <optional>
#include <random>

#include "comm/c10d/c10d_communicator.h"
#include "comm/shm/handover.h"
#include "comm/shm/shm_communicator.h"
#include "comm/wire.h"
#include "isoshard/error.h"

namespace isoshard {
namespace {

struct Preference {
  TransportKind transport = TransportKind::Auto;
  bool poison = false;
  bool native_reduction = false;
  std::int64_t threshold_divisor = 1;
  std::uint64_t token = 0;

  auto fields() { return std::tie(transport, poison, native_reduction, threshold_divisor, token); }
};

std::vector<Preference> share_preferences(const Settings& settings, Communicator& network) {
  std::random_device entropy;
  const Preference mine{settings.transport, settings.poison_released_memory, settings.native_reduction,
                        settings.threshold_divisor, std::uniform_int_distribution<std::uint64_t>()(entropy)};
  return wire::decode_each<Preference>(network.share(wire::encode(mine)));
}

// A rank that names a transport decides for those that say `auto`.
Settings agree_on(Settings settings, const std::vector<Preference>& preferences) {
  std::optional<std::size_t> decider;
  for (std::size_t rank = 0; rank < preferences.size(); ++rank) {
    settings.poison_released_memory = settings.poison_released_memory || preferences[rank].poison;
    settings.threshold_divisor = std::max(settings.threshold_divisor, preferences[rank].threshold_divisor);
    if (preferences[rank].native_reduction != preferences[0].native_reduction) {
      throw Error("ISOSHARD_REDUCTION differs between rank 0 and rank ", rank, ". Set it alike on every rank.");
    }
    if (preferences[rank].transport == TransportKind::Auto) continue;
    if (decider && preferences[rank].transport != settings.transport) {
      const auto name = [&](std::size_t r) {
        return preferences[r].transport == TransportKind::SharedMemory ? "shm" : "c10d";
      };
      throw Error("ISOSHARD_TRANSPORT is ", name(*decider), " on rank ", *decider, " and ", name(rank), " on rank ",
                  rank, ". Set it to the same value on every rank.");
    }
    decider = rank;
    settings.transport = preferences[rank].transport;
  }
  return settings;
}

// Runs one step of the set-up on every rank. Returns what stopped the first rank that it failed on, or nothing.
std::string obstacle_to(Communicator& network, const std::function<void()>& step) {
  std::string mine;
  try {
    step();
  } catch (const std::system_error& error) {
    mine = "rank " + std::to_string(network.rank()) + " could not " + error.what();
  }
  for (const std::string& obstacle : network.share(mine)) {
    if (!obstacle.empty()) return obstacle;
  }
  return {};
}

struct Attempt {
  std::unique_ptr<Communicator> transport;
  std::string obstacle;
};

Attempt try_shared_memory(Communicator& network, const Settings& settings) {
  const bool leads = network.rank() == 0;
  shm::Descriptor file;
  std::optional<shm::Giver> giver;
  std::optional<shm::Taker> taker;
  std::unique_ptr<Communicator> transport;

  const std::vector<std::function<void()>> steps{
      [&] {
        if (!leads) return;
        file = shm::Segment::create_file();
        giver.emplace(network.ranks());
      },
      [&] {
        const std::string address = network.share(leads ? giver->address() : "").front();
        if (!leads) taker.emplace(address);
      },
      [&] {
        if (leads) giver->give(file);
      },
      [&] {
        auto segment = std::make_shared<shm::Segment>(leads ? std::move(file) : taker->take(), network.rank());
        transport = shm::make_communicator(std::move(segment), network.rank(), network.ranks(), settings);
      }};
  for (const auto& step : steps) {
    if (std::string obstacle = obstacle_to(network, step); !obstacle.empty()) return {nullptr, std::move(obstacle)};
  }
  return {std::move(transport), {}};
}

// Null if the network itself is the choice.
std::unique_ptr<Communicator> choose(Communicator& network, c10::Device device, const Settings& agreed) {
  if (agreed.native_reduction && agreed.transport == TransportKind::SharedMemory) {
    throw Error(
        "ISOSHARD_REDUCTION is native, which needs the process group, and ISOSHARD_TRANSPORT is shm. Unset one.");
  }
  if (agreed.transport == TransportKind::ProcessGroup || agreed.native_reduction) return nullptr;

  Attempt attempt =
      device.is_cpu() ? try_shared_memory(network, agreed) : Attempt{nullptr, "the ranks compute on " + device.str()};
  if (attempt.transport) return std::move(attempt.transport);
  if (agreed.transport == TransportKind::Auto) return nullptr;
  throw Error("ISOSHARD_TRANSPORT is shm, which needs CPU ranks on one host, but ", attempt.obstacle,
              ". Set it to auto or c10d.");
}

}  // namespace

Connection connect(const ProcessGroups& groups, const Settings& settings) {
  if (!groups.data || c10d_calls::ranks(*groups.data) == 1) return {make_solo_communicator()};
  Settings until_agreed = settings;
  until_agreed.threshold_divisor = 1;
  const std::unique_ptr<Communicator> network = make_c10d_communicator(groups, until_agreed);
  try {
    const std::vector<Preference> preferences = share_preferences(settings, *network);
    const Settings agreed = agree_on(settings, preferences);
    std::unique_ptr<Communicator> better = choose(*network, groups.device, agreed);
    return {better ? std::move(better) : make_c10d_communicator(groups, agreed),
            RollCall(*groups.control, preferences.front().token)};
  } catch (const Error&) {
    throw;  // Every rank has it, and the group is sound.
  } catch (const CommunicationFailure& failure) {
    throw Error("while rank ", network->rank(), " was connecting to the others: ", failure.what(), ". ", kAfterFailure);
  } catch (...) {
    network->give_up();
    throw;
  }
}

}  // namespace isoshard
