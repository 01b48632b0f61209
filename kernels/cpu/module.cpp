// The Python face of the kernels. _cpu.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace twinpool;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

const Kernels& kernels_named(const std::string& name) {
    for (auto kernels = usable_kernels(); *kernels; kernels++) {
        if (name == (*kernels)->name) return **kernels;
    }
    throw std::invalid_argument("this CPU cannot run the " + name + " kernels");
}

template <class T>
Matrix<T> matrix(const Array<T, 2>& array) {
    return {array.data(), int(array.shape(0)), int(array.shape(1))};
}

// A program, and the arrays that its operations point into.
struct Recording {
    Program program;
    std::vector<nb::ndarray<nb::ro>> held;

    Recording(const Kernels& kernels, Team& team, Shape shape) : program(kernels, team, shape) {}

    template <class A>
    const A& hold(const A& array) {
        held.emplace_back(array);
        return array;
    }

    Matrix<float> floats(const Array<float, 2>& array) { return matrix(hold(array)); }

    std::span<InputGroup> inputs(const Array<uint8_t, 1>& array) {
        require(uintptr_t(array.data()) % alignof(InputGroup) == 0, "a buffer is misaligned");
        return {reinterpret_cast<InputGroup*>(hold(array).data()),
                array.size() / sizeof(InputGroup)};
    }
};

struct Ranker {
    const Kernels& kernels;
    int vocabulary;
    std::vector<float> scratch = std::vector<float>(vocabulary + kScratchPadding);

    std::vector<std::pair<int, double>> rank(Array<const float, 1> logits, float temperature,
                                             int top_k, float top_p, float min_p, uint64_t key,
                                             int count) {
        constexpr int kMostChoices = 32;
        require(logits.size() == size_t(vocabulary), "wrong number of logits");
        require(0 < count && count <= kMostChoices, "too many choices");
        Choice best[kMostChoices];
        int found = kernels.rank(logits.data(), vocabulary, {temperature, top_k, top_p, key, min_p},
                                 scratch.data(), best, count);
        std::vector<std::pair<int, double>> choices;
        for (int i = 0; i < found; i++) choices.emplace_back(best[i].token, best[i].score);
        return choices;
    }
};

size_t packed_bytes(int rows, int width) {
    return matrix_bytes(size_t(pieces(rows, kPanel)) * pieces(width, kGroup));
}

void pack(const std::string& isa, Array<const float, 2> weights, Array<uint8_t, 1> out,
          int first_row, int rows) {
    const Kernels& kernels = kernels_named(isa);
    auto plain = matrix(weights);
    require(out.size() == packed_bytes(rows, plain.width), "wrong packed size");
    require(0 <= first_row && first_row % kPanel == 0 && plain.rows <= rows - first_row,
            "the rows do not begin a panel of the matrix");
    nb::gil_scoped_release released;
    kernels.pack(plain.data, plain.rows, plain.width, out.data(), first_row / kPanel,
                 pieces(rows, kPanel));
}

void make_team(Team* team, const std::vector<std::pair<int, int>>& places,
               std::optional<Array<const uint8_t, 1>> busy) {
    std::vector<Seat> seats;
    for (auto [cpu, owner] : places) {
        require(owner < 0 || (busy && size_t(owner) < busy->size()), "a seat's owner is unknown");
        seats.push_back({cpu, owner < 0 ? nullptr : busy->data() + owner});
    }
    require(!seats.empty(), "a team needs a seat");
    new (team) Team(seats);
}

void bind_program(nb::module_& module) {
    using Rows = Array<float, 2>;
    using Inputs = Array<uint8_t, 1>;
    using ExpertIds = Array<int32_t, 2>;
    // A converted array would be a copy, and the program would never see the original.
    auto exact = [](const char* name) { return nb::arg(name).noconvert(); };

    nb::class_<Recording>(module, "Program")
        .def(
            "__init__",
            [](Recording* self, const std::string& isa, Team& team, int rows, int outputs,
               int context, int blocks, int vocabulary) {
                new (self) Recording(kernels_named(isa), team,
                                     {rows, outputs, context, blocks, vocabulary});
            },
            "isa"_a, "team"_a, "rows"_a, "outputs"_a, "context"_a, "blocks"_a, "vocabulary"_a,
            nb::keep_alive<1, 3>())
        .def(
            "embed",
            [](Recording& r, Array<const uint16_t, 2> table, Rows out) {
                r.program.embed(matrix(r.hold(table)), r.floats(out));
            },
            exact("table"), exact("out"))
        .def(
            "norm",
            [](Recording& r, Rows x, Array<const float, 1> weight, float epsilon, Inputs out) {
                r.program.norm(r.floats(x), {r.hold(weight).data(), weight.size()}, epsilon,
                               r.inputs(out));
            },
            exact("x"), exact("weight"), "epsilon"_a, exact("out"))
        .def(
            "quantize",
            [](Recording& r, Rows x, Inputs out) {
                r.program.quantize(r.floats(x), r.inputs(out));
            },
            exact("x"), exact("out"))
        .def(
            "swiglu",
            [](Recording& r, Rows x, Inputs out) { r.program.swiglu(r.floats(x), r.inputs(out)); },
            exact("gate_up"), exact("out"))
        .def(
            "multiply",
            [](Recording& r, Inputs x, int width, Array<const uint8_t, 1> weights, Rows out,
               bool add) {
                r.program.multiply(r.inputs(x), width, {r.hold(weights).data(), weights.size()},
                                   r.floats(out), add);
            },
            exact("x"), "width"_a, exact("weights"), exact("out"), "add"_a)
        .def(
            "add",
            [](Recording& r, Rows x, Array<const float, 1> bias) {
                r.program.add(r.floats(x), {r.hold(bias).data(), bias.size()});
            },
            exact("x"), exact("bias"))
        .def(
            "norm_heads",
            [](Recording& r, Rows qkv, int heads, int kv_heads, Array<const float, 2> weights,
               float epsilon) {
                r.program.norm_heads(r.floats(qkv), {heads, kv_heads}, matrix(r.hold(weights)),
                                     epsilon);
            },
            exact("qkv"), "heads"_a, "kv_heads"_a, exact("qk_norm"), "epsilon"_a)
        .def(
            "attend",
            [](Recording& r, Rows qkv, Array<const float, 2> rope_cache, Array<Half, 4> keys,
               Array<Half, 4> values, int window, Rows out) {
                int dim = int(values.shape(3));
                require(dim > 0 && keys.size() == values.size() && values.shape(2) == kBlock,
                        "wrong cache shape");
                LayerCache cache{r.hold(keys).data(), r.hold(values).data(), int(values.shape(1)),
                                 dim};
                Heads heads{int(out.shape(1)) / dim, int(values.shape(0))};
                r.program.attend(r.floats(qkv), matrix(r.hold(rope_cache)), heads, cache, window,
                                 r.floats(out));
            },
            exact("qkv"), exact("rope_cache"), exact("keys"), exact("values"), "window"_a,
            exact("out"))
        .def(
            "keep_outputs", [](Recording& r, Rows x) { r.program.keep_outputs(r.floats(x)); },
            exact("x"))
        .def(
            "route",
            [](Recording& r, Rows x, Array<const float, 1> weight, float epsilon,
               Array<const float, 2> gate, bool normalise, ExpertIds topk_ids, Rows topk_weights,
               Array<int64_t, 1> loads) {
                r.program.route(r.floats(x), {r.hold(weight).data(), weight.size()}, epsilon,
                                matrix(r.hold(gate)), normalise, matrix(r.hold(topk_ids)),
                                r.floats(topk_weights), {r.hold(loads).data(), loads.size()});
            },
            exact("x"), exact("weight"), "epsilon"_a, exact("gate"), "normalise"_a,
            exact("topk_ids"), exact("topk_weights"), exact("loads"))
        .def(
            "gather",
            [](Recording& r, Inputs x, int width, ExpertIds topk_ids, int expert, Inputs out) {
                r.program.gather(r.inputs(x), width, matrix(r.hold(topk_ids)), expert,
                                 r.inputs(out));
            },
            exact("x"), "width"_a, exact("topk_ids"), "expert"_a, exact("out"))
        .def(
            "scatter",
            [](Recording& r, Rows output, Rows topk_weights, Rows add_to) {
                r.program.scatter(r.floats(output), r.floats(topk_weights), r.floats(add_to));
            },
            exact("output"), exact("topk_weights"), exact("add_to"))
        .def("end_segment", [](Recording& r) { r.program.end_segment(); })
        .def("replay",
             [](Recording& r, int segment, int rows) {
                 nb::gil_scoped_release released;
                 r.program.replay(segment, rows);
             })
        .def("run", [](Recording& r, const std::vector<int32_t>& tokens,
                       const std::vector<int32_t>& slices, const std::vector<int32_t>& tables,
                       int first, int end) {
            nb::gil_scoped_release released;
            return r.program.run(tokens,
                                 {reinterpret_cast<const Slice*>(slices.data()), slices.size() / 4},
                                 tables, first, end);
        });
}

}  // namespace

NB_MODULE(_cpu, module) {
    module.attr("WEIGHT_FORMAT") = kWeightFormat;
    module.attr("GROUP") = kGroup;
    module.attr("BLOCK") = kBlock;
    module.attr("INPUT_GROUP_BYTES") = sizeof(InputGroup);

    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (auto kernels = usable_kernels(); *kernels; kernels++)
            names.push_back((*kernels)->name);
        return names;
    });
    module.def("packed_bytes", packed_bytes);
    module.def("pack", pack, "isa"_a, "weights"_a, "out"_a.noconvert(), "first_row"_a, "rows"_a);

    nb::class_<Team>(module, "Team")
        .def("__init__", make_team, "seats"_a, "busy"_a.noconvert() = nb::none(),
             nb::keep_alive<1, 3>())
        .def_prop_ro("free_seats", &Team::free_seats)
        .def_prop_ro("progress", &Team::progress);

    nb::class_<Ranker>(module, "Ranker")
        .def("__init__",
             [](Ranker* self, const std::string& isa, int vocabulary) {
                 require(vocabulary > 0, "the vocabulary is empty");
                 new (self) Ranker{kernels_named(isa), vocabulary};
             })
        .def("rank", &Ranker::rank);

    bind_program(module);
}
