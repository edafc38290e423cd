#include "schedule/delivery.h"

#include "device/bytes.h"
#include "device/fold.h"

namespace isoshard {
namespace {

std::int64_t bytes_in(const Delivery& delivery) { return static_cast<std::int64_t>(delivery.tensor.nbytes()); }

std::vector<std::int64_t> bytes_by_peer(const std::vector<Delivery>& deliveries, int ranks) {
  std::vector<std::int64_t> bytes(ranks);
  for (const Delivery& delivery : deliveries) bytes.at(delivery.peer) += aligned(bytes_in(delivery));
  return bytes;
}

// Each one's place among the parcels, which begin at `starts`.
std::vector<at::Tensor> places_in(const at::Tensor& parcels, std::vector<std::int64_t> starts,
                                  const std::vector<Delivery>& deliveries) {
  std::vector<at::Tensor> places;
  places.reserve(deliveries.size());
  for (const Delivery& delivery : deliveries) {
    places.push_back(view_bytes(parcels, {starts[delivery.peer], bytes_in(delivery)}, delivery.tensor.scalar_type()));
    starts[delivery.peer] += aligned(bytes_in(delivery));
  }
  return places;
}

}  // namespace

void deliver(Network& network, const std::vector<Delivery>& sent, const std::vector<Delivery>& received) {
  const auto splits =
      std::make_shared<Splits>(bytes_by_peer(sent, network.ranks()), bytes_by_peer(received, network.ranks()));
  const auto write = [&](const at::Tensor& parcels) {
    std::vector<Cast> copies;
    for (const at::Tensor& place : places_in(parcels, splits->sent_starts, sent)) {
      copies.push_back({sent[copies.size()].tensor, place});
    }
    cast_all(copies);
  };
  const Arrival arrival = network.world().all_to_all(splits, network.device(), write).wait();
  std::vector<Cast> copies;
  for (const at::Tensor& place : places_in(arrival.bytes, *arrival.starts, received)) {
    copies.push_back({place, received[copies.size()].tensor});
  }
  cast_all(copies);
}

}  // namespace isoshard
