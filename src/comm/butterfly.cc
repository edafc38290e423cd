#include "comm/butterfly.h"

#include <bit>
#include <optional>

#include "comm/wire.h"

namespace isoshard {
namespace {

// The doubling needs a power of two. So the first ranks form pairs, in which the odd one leaves it to the even one.
struct Itinerary {
  std::optional<int> partner;
  bool sits_out = false;
  std::vector<int> swaps;
};

Itinerary itinerary_of(int rank, int ranks) {
  const auto places = static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks)));
  const int pairs = ranks - places;
  Itinerary itinerary;
  if (rank < 2 * pairs) itinerary = {rank ^ 1, rank % 2 == 1};
  const int place = itinerary.partner ? rank / 2 : rank - pairs;
  for (int distance = 1; distance < places && !itinerary.sits_out; distance *= 2) {
    const int other = place ^ distance;
    itinerary.swaps.push_back(other < pairs ? 2 * other : other + pairs);
  }
  return itinerary;
}

class Butterfly final : public Control {
 public:
  Butterfly(int rank, int ranks, std::unique_ptr<Links> links)
      : Control(rank, ranks), itinerary_(itinerary_of(rank, ranks)), links_(std::move(links)) {}

  void raise_flag(std::uint64_t flag) override {
    if (links_) links_->raise_flag(flag);
  }
  std::uint64_t highest_flag() override { return links_ ? links_->highest_flag() : 0; }
  std::string give_up(bool is_own_fault) noexcept override { return links_ ? links_->give_up(is_own_fault) : ""; }

 private:
  Bundle combine(Bundle known) override {
    if (itinerary_.sits_out) {
      send(*itinerary_.partner, known);
      if (links_) known = receive(*itinerary_.partner);
    } else if (itinerary_.partner) {
      known.add(receive(*itinerary_.partner));
    }
    for (const int peer : itinerary_.swaps) {
      send(peer, known);
      known.add(receive(peer));
    }
    if (itinerary_.partner && !itinerary_.sits_out) send(*itinerary_.partner, known);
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

  Itinerary itinerary_;
  std::unique_ptr<Links> links_;
};

}  // namespace

std::vector<int> butterfly_peers(int rank, int ranks) {
  Itinerary itinerary = itinerary_of(rank, ranks);
  if (itinerary.partner) itinerary.swaps.push_back(*itinerary.partner);
  return itinerary.swaps;
}

std::unique_ptr<Control> make_butterfly(int rank, int ranks, std::unique_ptr<Links> links) {
  return std::make_unique<Butterfly>(rank, ranks, std::move(links));
}

}  // namespace isoshard
