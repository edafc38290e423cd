#include "transport/connect.h"

#include <optional>

#include "isoshard/error.h"
#include "transport/c10d_transport.h"
#include "transport/shm/handover.h"
#include "transport/shm/shm_transport.h"
#include "transport/wire.h"

namespace isoshard {
namespace {

struct Preference {
  TransportKind transport = TransportKind::Auto;
  bool poison = false;
  bool native_reduction = false;

  auto fields() { return std::tie(transport, poison, native_reduction); }
};

// A rank that names a transport decides for those that say `auto`.
Settings agree_on(Settings settings, Transport& network) {
  const auto preferences = wire::decode_each<Preference>(network.share(
      wire::encode(Preference{settings.transport, settings.poison_released_memory, settings.native_reduction})));
  std::optional<std::size_t> decider;
  for (std::size_t rank = 0; rank < preferences.size(); ++rank) {
    settings.poison_released_memory = settings.poison_released_memory || preferences[rank].poison;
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
std::string obstacle_to(Transport& network, const std::function<void()>& step) {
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
  std::unique_ptr<Transport> transport;
  std::string obstacle;
};

Attempt try_shared_memory(Transport& network, const Settings& settings) {
  const bool leads = network.rank() == 0;
  shm::Descriptor file;
  std::optional<shm::Giver> giver;
  std::optional<shm::Taker> taker;
  std::unique_ptr<Transport> transport;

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
        transport = shm::make_transport(std::move(segment), network.rank(), network.ranks(), settings);
      }};
  for (const auto& step : steps) {
    if (std::string obstacle = obstacle_to(network, step); !obstacle.empty()) return {nullptr, std::move(obstacle)};
  }
  return {std::move(transport), {}};
}

// Null if the network itself is the choice.
std::unique_ptr<Transport> choose(Transport& network, c10::Device device, const Settings& settings) {
  const Settings agreed = agree_on(settings, network);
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

std::unique_ptr<Transport> connect(const ProcessGroups& groups, const Settings& settings) {
  if (!groups.data || c10d_calls::ranks(*groups.data) == 1) return make_solo_transport();
  std::unique_ptr<Transport> network = make_c10d_transport(groups, settings);
  try {
    std::unique_ptr<Transport> better = choose(*network, groups.device, settings);
    return better ? std::move(better) : std::move(network);
  } catch (const Error&) {
    throw;  // Every rank has it, and the group is sound.
  } catch (const TransportFailure& failure) {
    throw Error("while rank ", network->rank(), " was connecting to the others: ", failure.what(), ". ", kAfterFailure);
  } catch (...) {
    network->give_up();
    throw;
  }
}

}  // namespace isoshard
