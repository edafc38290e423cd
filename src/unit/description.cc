#include "unit/description.h"

#include <functional>

#include "isoshard/error.h"

namespace isoshard {

std::uint64_t signature_of(const Description& description) {
  std::string values;
  for (const Fact& fact : description) values += fact.value + '\n';
  return std::hash<std::string>()(values);
}

void require_same(const std::vector<Description>& by_rank) {
  const Description& first = by_rank.front();
  for (std::size_t index = 0; index < first.size(); ++index) {
    for (std::size_t rank = 1; rank < by_rank.size(); ++rank) {
      const std::string value = index < by_rank[rank].size() ? by_rank[rank][index].value : "absent";
      if (value == first[index].value) continue;
      throw Error("ranks wrapped different models. ", first[index].subject, " ", first[index].value, " on rank 0 and ",
                  value, " on rank ", rank, ". Build and set up the same model on every rank.");
    }
  }
}

}  // namespace isoshard
