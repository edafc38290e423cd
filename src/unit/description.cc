#include "unit/description.h"

#include <functional>

#include "isoshard/error.h"

namespace isoshard {

std::uint64_t signature_of(const Description& description) {
  std::string values;
  for (const Fact& fact : description) values += fact.value + '\n';
  return std::hash<std::string>()(values);
}

void require_same(const ByRank<Description>& by_rank) {
  const Description& first = by_rank.front();
  for (std::size_t index = 0; index < first.size(); ++index) {
    for (const auto& [rank, end, other] : by_rank.runs()) {
      const std::string value = index < other.size() ? other[index].value : "absent";
      if (value == first[index].value) continue;
      throw Error("ranks wrapped different models. ", first[index].subject, " ", first[index].value, " on rank 0 and ",
                  value, " on rank ", rank, ". Build and set up the same model on every rank.");
    }
  }
}

}  // namespace isoshard
