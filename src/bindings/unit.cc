#include "isoshard/unit.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "bindings.h"
#include "isoshard/parameter_store.h"
#include "module_slots.h"

namespace isoshard::bindings {
namespace {

// A store's description of its parameters, with the Python objects that it rests on.
//
// The engine asks whether those have changed three times for each unit of each step. Looking from here takes a tenth of
// the time that it would in Python. Every call needs the GIL.
class Snapshot {
 public:
  // A module's table of parameters, a key, and the two tensors that it may show there.
  using Slot = std::tuple<py::dict, py::str, py::object, py::object>;

  // With `is_lasting` false, it never holds.
  Snapshot(std::vector<StoredParameter> parameters, std::vector<Slot> slots, const std::vector<py::object>& tensors,
           bool is_lasting)
      : parameters_(std::move(parameters)), slots_(std::move(slots)), is_lasting_(is_lasting) {
    for (const py::object& tensor : tensors) tensors_.emplace_back(tensor, look_at(tensor));
  }

  const std::vector<StoredParameter>& parameters() const { return parameters_; }

  bool still_holds() const {
    const auto is_as_it_was = [](const Slot& slot) {
      const auto& [table, key, stored, gathered] = slot;
      const PyObject* held = PyDict_GetItem(table.ptr(), key.ptr());
      return held == stored.ptr() || (held == gathered.ptr() && !gathered.is_none());
    };
    return is_lasting_ && std::ranges::all_of(slots_, is_as_it_was) &&
           std::ranges::all_of(tensors_, [](const auto& t) { return look_at(t.first) == t.second; });
  }

  bool has_any_gradient() const {
    return std::ranges::any_of(
        slots_, [](const Slot& slot) { return THPVariable_Unpack(std::get<2>(slot).ptr()).grad().defined(); });
  }

 private:
  // It has no reference to the tensor itself, since `Module.to` refuses a DTensor that has one.
  struct Look {
    const void* identity;
    const void* local;
    bool has_gather_hook;
    bool requires_grad;
    std::optional<at::ScalarType> grad_dtype;
    bool has_own_grad_dtype;
    c10::SmallVector<std::int64_t, 4> shape;

    bool operator==(const Look&) const = default;
  };

  // `parameters_` keeps each local tensor alive, so no other can take its address.
  static Look look_at(const py::object& tensor) {
    const at::Tensor& unpacked = THPVariable_Unpack(tensor.ptr());
    static auto* const hook = new py::str("fsdp_pre_all_gather");
    const py::object local = local_of(tensor);
    return {unpacked.unsafeGetTensorImpl(),
            local ? THPVariable_Unpack(local.ptr()).unsafeGetTensorImpl() : nullptr,
            local && py::hasattr(local, *hook),
            unpacked.requires_grad(),
            unpacked.grad_dtype(),
            has_own_grad_dtype(unpacked),
            c10::SmallVector<std::int64_t, 4>(unpacked.sizes())};
  }

  std::vector<StoredParameter> parameters_;
  std::vector<Slot> slots_;
  std::vector<std::pair<py::object, Look>> tensors_;
  bool is_lasting_;
};

// Forwards to `isoshard._wrap.parameters.store.ModuleStore`.
class PythonStore final : public ParameterStore {
 public:
  explicit PythonStore(py::object store) : store_(share(std::move(store))) {}

  const std::vector<StoredParameter>& parameters() override {
    const py::gil_scoped_acquire gil;
    *snapshot_ = snapshot_that_holds();
    if (snapshot_->is_none()) *snapshot_ = store_->attr("describe")();
    return snapshot_->cast<const Snapshot&>().parameters();
  }

  std::vector<bool> trainable() override {
    const py::gil_scoped_acquire gil;
    // A snapshot that the engine has not seen may be newer than what it knows.
    const py::object snapshot = snapshot_that_holds();
    if (!snapshot.is_none() && snapshot.is(*snapshot_)) return {};
    return store_->attr("trainable")().cast<std::vector<bool>>();
  }

  at::Tensor parameter(std::size_t parameter) override {
    return call<std::optional<at::Tensor>>("parameter", parameter).value_or(at::Tensor());
  }

  std::vector<at::Tensor> adopt(const std::vector<at::Tensor>& gathered) override {
    return or_undefined(call<MaybeTensors>("adopt", gathered));
  }

  std::vector<at::Tensor> gradients() override {
    const py::gil_scoped_acquire gil;
    if (const py::object current = store_->attr("snapshot"); !current.is_none()) {
      const auto& snapshot = current.cast<const Snapshot&>();
      if (!snapshot.has_any_gradient()) return std::vector<at::Tensor>(snapshot.parameters().size());
    }
    return or_undefined(store_->attr("gradients")().cast<MaybeTensors>());
  }

  std::int64_t count_gradient_writes() override { return call<std::int64_t>("count_gradient_writes"); }

  at::Tensor assembled(std::size_t parameter) override { return call<at::Tensor>("assembled", parameter); }

  at::Tensor unwrap_gradient(std::size_t parameter, const at::Tensor& gradient) override {
    return call<at::Tensor>("unwrap_gradient", parameter, gradient);
  }

  void show_gathered() override { call("show_gathered"); }
  void show_stored() override { call("show_stored"); }
  void release_copies() override { call("release_copies"); }

  bool show_gradients() override {
    const py::gil_scoped_acquire gil;
    const py::object current = store_->attr("snapshot");
    if (!current.is_none() && !current.cast<const Snapshot&>().has_any_gradient()) return false;
    store_->attr("show_gradients")();
    return true;
  }

  void set_gradients(const std::vector<at::Tensor>& gradients) override {
    const py::gil_scoped_acquire gil;
    const py::object table = store_->attr("table")();
    for (const std::size_t index : table.cast<const SlotTable&>().set_new_gradients(gradients)) {
      store_->attr("set_gradient")(index, gradients[index]);
    }
  }

  void clear_gradient(std::size_t parameter) override { call("clear_gradient", parameter); }
  void announce_gradients() override { call("announce_gradients"); }

 private:
  py::object snapshot_that_holds() const {
    py::object snapshot = store_->attr("snapshot");
    return !snapshot.is_none() && snapshot.cast<const Snapshot&>().still_holds() ? snapshot : py::none();
  }

  template <typename Result = void, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) {
    const py::gil_scoped_acquire gil;
    return store_->attr(method)(arguments...).template cast<Result>();
  }

  std::shared_ptr<py::object> store_;
  std::shared_ptr<py::object> snapshot_ = share(py::none());
};

Precision make_precision(MaybeDtype param_dtype, MaybeDtype reduce_dtype,
                         const std::vector<std::pair<std::string, MaybeDtype>>& overrides, MaybeDtype grad_dtype) {
  Precision precision{param_dtype, reduce_dtype, {}, grad_dtype};
  for (const auto& [pattern, dtype] : overrides) precision.overrides.push_back({pattern, dtype});
  precision.validate();
  return precision;
}

}  // namespace

void bind_unit(py::module_& module) {
  py::class_<Precision>(module, "Precision")
      .def(py::init(&make_precision))
      .def("compute_dtype", &Precision::compute_dtype);
  module.def("require_match", &require_match);

  using Sizes = std::vector<std::int64_t>;
  py::class_<StoredParameter>(module, "StoredParameter")
      .def(py::init<std::vector<std::string>, Sizes, Sizes, at::Tensor, bool, MaybeDtype, bool, bool, std::int64_t,
                    bool, bool, MaybeDtype, bool>(),
           py::arg("names"), py::arg("shape"), py::arg("strides"), py::arg("values"), py::arg("requires_grad"),
           py::arg("compute_dtype"), py::arg("is_written") = false, py::arg("is_assembled") = false,
           py::arg("shard_dim") = 0, py::arg("is_wrapped") = false, py::arg("is_derived") = false,
           py::arg("grad_dtype") = py::none(), py::arg("takes_any_grad_dtype") = false);

  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init<std::vector<StoredParameter>, std::vector<Snapshot::Slot>, std::vector<py::object>, bool>())
      .def("still_holds", &Snapshot::still_holds);

  py::class_<SlotTable>(module, "SlotTable")
      .def(py::init<py::list>())
      .def("is_intact", &SlotTable::is_intact)
      .def("shows_what_computes", &SlotTable::shows_what_computes)
      .def("show_copies", &SlotTable::show_copies)
      .def("show_stored", &SlotTable::show_stored)
      .def("rest_copies", &SlotTable::rest_copies)
      .def("release_copies", &SlotTable::release_copies);
  module.def("outline_of", &outline_of);

  py::class_<Behaviour>(module, "Behaviour")
      .def_readwrite("reshard_after_forward", &Behaviour::reshard_after_forward)
      .def_readwrite("reshard_after_backward", &Behaviour::reshard_after_backward)
      .def_readwrite("shards_after_forward", &Behaviour::shards_after_forward)
      .def_readwrite("gather_in_backward", &Behaviour::gather_in_backward)
      .def_readwrite("sync_replicas", &Behaviour::sync_replicas)
      .def_readwrite("sync_gradients", &Behaviour::sync_gradients)
      .def_readwrite("divide_factor", &Behaviour::divide_factor)
      .def_readwrite("keep_gathered_memory", &Behaviour::keep_gathered_memory)
      .def_readwrite("fingerprints_terms", &Behaviour::fingerprints_terms)
      .def_readwrite("widen_lookups", &Behaviour::widen_lookups);

  py::class_<UnitStats>(module, "UnitStats")
      .def_readonly("gathers", &UnitStats::gathers)
      .def_readonly("exchanges", &UnitStats::exchanges)
      .def_readonly("gathered_bytes", &UnitStats::gathered_bytes)
      .def_readonly("whole_bytes", &UnitStats::whole_bytes)
      .def_readonly("gather_bytes", &UnitStats::gather_bytes)
      .def_readonly("exchange_bytes", &UnitStats::exchange_bytes)
      .def_readonly("seconds_waiting_for_gathers", &UnitStats::seconds_waiting_for_gathers)
      .def_readonly("seconds_waiting_for_exchanges", &UnitStats::seconds_waiting_for_exchanges);

  module.def("reaches_a_unit", &reaches_a_unit);
  module.def("lasting_alias", &lasting_alias);
  module.def("has_accumulator_hooks", &has_accumulator_hooks);
  py::class_<GroupOptions>(module, "GroupOptions")
      .def(py::init([](const Engine& engine, py::object store, bool replicated, Precision precision, int replicas,
                       c10::Device device) {
        return GroupOptions{engine,
                            std::make_shared<PythonStore>(std::move(store)),
                            replicated ? Strategy::Replicate : Strategy::Shard,
                            std::move(precision),
                            {replicas, device}};
      }));
  py::class_<Unit>(module, "Unit")
      .def(py::init<const std::string&, std::vector<GroupOptions>>())
      .def("group", &Unit::group)
      .def_static("link", &Unit::link, WithoutGil())
      .def_static("set_reduction_tree", &Unit::set_reduction_tree, WithoutGil())
      .def("reduction_tree", &Unit::reduction_tree)
      .def_property_readonly("is_reproducible", &Unit::is_reproducible)
      .def_property_readonly("micro_batch", &Unit::micro_batch)
      .def_property_readonly("runs_filler", &Unit::runs_filler)
      .def_static("choose_buckets", &Unit::choose_buckets)
      .def_static("most_shards", &Unit::most_shards)
      .def("has_open_branch", &Unit::has_open_branch, WithoutGil())
      .def("before_forward", &Unit::before_forward, WithoutGil())
      .def("after_forward", &Unit::after_forward, WithoutGil())
      .def("abandon_forward", &Unit::abandon_forward, WithoutGil())
      .def("gather", &Unit::gather, WithoutGil())
      .def("release", &Unit::release, WithoutGil())
      .def("set_forward_prefetch", &Unit::set_forward_prefetch, WithoutGil())
      .def("set_backward_prefetch", &Unit::set_backward_prefetch, WithoutGil())
      .def("start_gather", &Unit::start_gather, WithoutGil())
      .def("finish_gather", &Unit::finish_gather, WithoutGil())
      .def("start_reduce", &Unit::start_reduce, WithoutGil())
      .def("finish_reduce", &Unit::finish_reduce, WithoutGil())
      .def("discard_kept_gradients", &Unit::discard_kept_gradients, WithoutGil())
      .def("kept_gradients", &Unit::kept_gradients, WithoutGil())
      .def("note_cleared_gradients", &Unit::note_cleared_gradients, WithoutGil())
      .def("note_loaded", &Unit::note_loaded, WithoutGil())
      .def("note_step", &Unit::note_step, WithoutGil())
      .def("let_go_of_shards", &Unit::let_go_of_shards, WithoutGil())
      .def("widen_lookup", &Unit::widen_lookup, WithoutGil())
      .def("lookup_sink", &Unit::lookup_sink, WithoutGil())
      .def(
          "take_term_fingerprints",
          [](const Unit& unit) {
            std::vector<std::pair<at::Tensor, std::optional<std::int64_t>>> all;
            for (auto& [totals, k] : unit.take_term_fingerprints()) all.emplace_back(totals, k);
            return all;
          },
          WithoutGil())
      .def("behaviour", &Unit::behaviour)
      .def("set_behaviour", &Unit::set_behaviour, WithoutGil())
      .def("stats", &Unit::stats);
}

}  // namespace isoshard::bindings
