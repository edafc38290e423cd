#include "comm/butterfly.h"

#include <bit>
#include <optional>

#include "comm/wire.h"

namespace isoshard {
namespace {

// The doubling needs a power of two. So the first ranks form pairs, in which the odd one leaves it to the even one.
struct ButterflyRoute {
  std::optional<int> partner;
  bool sits_out = false;
  std::vector<int> swaps;
};

ButterflyRoute route_of(int rank, int ranks) {
  const auto places = static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks)));
  const int pairs = ranks - places;
  ButterflyRoute route;
  if (rank < 2 * pairs) route = {rank ^ 1, rank % 2 == 1};
  const int place = route.partner ? rank / 2 : rank - pairs;
  for (int distance = 1; distance < places && !route.sits_out; distance *= 2) {
    const int other = place ^ distance;
    route.swaps.push_back(other < pairs ? 2 * other : other + pairs);
  }
  return route;
}

class Butterfly final : public Control {
 public:
  Butterfly(int rank, int ranks, std::unique_ptr<Links> links)
      : Control(rank, ranks), route_(route_of(rank, ranks)), links_(std::move(links)) {}

  void raise_flag(std::uint64_t flag) override {
    if (links_) links_->raise_flag(flag);
  }
  std::uint64_t highest_flag() override { return links_ ? links_->highest_flag() : 0; }
  std::string give_up(bool is_own_fault) noexcept override { return links_ ? links_->give_up(is_own_fault) : ""; }

 private:
  Bundle combine(Bundle known) override {
    if (route_.sits_out) {
      send(*route_.partner, known);
      if (links_) known = receive(*route_.partner);
    } else if (route_.partner) {
      known.add(receive(*route_.partner));
    }
    for (const int peer : route_.swaps) {
      send(peer, known);
      known.add(receive(peer));
    }
    if (route_.partner && !route_.sits_out) send(*route_.partner, known);
    if (links_) return known;
    Bundle echo{.tally = known.tally};
    echo.messages.add(0, ranks(), known.messages.front());
    return echo;
  }

  void send(int peer, const Bundle& bundle) {
    const std::string message = wire::encode(bundle);
    count_sent(message);
    if (links_) links_->send(peer, message);
  }

  Bundle receive(int peer) { return links_ ? wire::decode<Bundle>(links_->receive(peer)) : Bundle{}; }

  ButterflyRoute route_;
  std::unique_ptr<Links> links_;
};

}  // namespace

std::vector<int> butterfly_peers(int rank, int ranks) {
  ButterflyRoute route = route_of(rank, ranks);
  if (route.partner) route.swaps.push_back(*route.partner);
  return route.swaps;
}

std::unique_ptr<Control> make_butterfly(int rank, int ranks, std::unique_ptr<Links> links) {
  return std::make_unique<Butterfly>(rank, ranks, std::move(links));
}

}  // namespace isoshard
