#include "unit/description.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <functional>
#include <iomanip>

#include "isoshard/error.h"
#include "unit/parameter_group.h"

namespace isoshard {

Description describe(const ParameterGroup& group) {
  Description facts;
  const auto add = [&](const std::string& subject, std::string value) {
    facts.push_back({"In unit '" + group.name() + "', " + subject, std::move(value)});
  };
  add("parameters are", group.is_replicated() ? "replicated" : c10::str("cut into ", group.owners(), " shards"));
  for (std::size_t index = 0; index < group.parameters().size(); ++index) {
    const Parameter& parameter = *group.parameters()[index];
    const StoredParameter& stored = parameter.stored();
    const std::string quoted = "'" + parameter.name() + "'";
    add(c10::str("parameter ", index, " is"), "'" + c10::Join("' tied to '", stored.names) + "'");
    add(quoted + " has shape", c10::str(at::IntArrayRef(stored.shape)));
    add(quoted + " is cut along dimension", std::to_string(stored.shard_dim));
    add(quoted + " has dtype", dtype_name(stored.values.scalar_type()));
    add(quoted + " has compute dtype", dtype_name(parameter.compute_dtype()));
    add(quoted + " has grad_dtype", stored.takes_any_grad_dtype ? "None" : dtype_name(parameter.grad_dtype(kUnused)));
    add(quoted + " has requires_grad", stored.requires_grad ? "True" : "False");
  }
  add(c10::str("parameter ", group.parameters().size(), " is"), "absent");
  add("reduce_dtype is", group.precision().reduce_dtype ? dtype_name(*group.precision().reduce_dtype) : "None");
  add("the policy's grad_dtype is", group.precision().grad_dtype ? dtype_name(*group.precision().grad_dtype) : "None");
  add("the gradient divide factor is", c10::str(std::setprecision(17), group.fold_rule().divisor));
  add("the reduction tree is", group.step().tree().text());
  add("reproducible mode is", group.step().is_reproducible() ? "on" : "off");
  add("embedding gradients are summed in", group.behaviour().widen_lookups ? "float32" : "bfloat16");
  add("a number for reshard_after_forward is", std::to_string(group.behaviour().shards_after_forward));
  add("requires_all_reduce is", group.behaviour().sync_replicas ? "True" : "False");
  return facts;
}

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

void require_same_replicas(const ParameterGroup& group, const ShardFingerprints& shards, const char* problem,
                           const char* fix) {
  if (shards.runs().size() == 1) return;
  const int owners = group.is_replicated() ? 1 : group.owners();
  for (int rank = owners; rank < group.ranks(); ++rank) {
    const std::vector<std::uint64_t>& first = shards[rank % owners];
    const std::vector<std::uint64_t>& other = shards[rank];
    if (first == other || first.size() != other.size()) continue;
    const auto index = std::mismatch(first.begin(), first.end(), other.begin()).first - first.begin();
    throw Error(problem, " In unit '", group.name(), "', '", group.parameters().at(index)->name(),
                "' differs between rank ", rank % owners, " and rank ", rank, ". ", fix);
  }
}

}  // namespace isoshard
