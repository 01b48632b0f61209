// The Python face of the kernels. _cpu.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "aligner.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace twinpool;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

using Cached = nb::ndarray<nb::ndim<4>, nb::c_contig, nb::device::cpu>;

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

    std::span<const float> numbers(const Array<const float, 1>& array) {
        return {hold(array).data(), array.size()};
    }

    Weights weights(const Layout& layout, const Array<const uint8_t, 1>& bytes) {
        require(bytes.size() == layout.bytes(), "wrong packed size");
        return {layout, hold(bytes).data()};
    }

    // With no keys yet.
    LayerCache cache(const Cached& values) {
        const bool is_int8 = values.itemsize() == 4;
        const int items = int(values.shape(3)), dim = is_int8 ? 4 * (items - 1) : items;
        const LayerCache cache{nullptr, static_cast<uint8_t*>(hold(values).data()),
                               int(values.shape(1)), dim, is_int8};
        require(dim > 0 && values.shape(0) > 0 && values.shape(2) == kBlock &&
                    values.shape(3) * values.itemsize() == size_t(cache.head_bytes()),
                "wrong cache shape");
        return cache;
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

void bind_suffix_index(nb::module_& module) {
    using Tokens = std::vector<int>;
    using Pair = std::pair<int, float>;
    nb::class_<TokenRing>(module, "TokenRing")
        .def("__init__", [](TokenRing* self, uint32_t capacity) {
            require(std::has_single_bit(capacity) && capacity <= 1 << 30, "no such capacity");
            new (self) TokenRing(capacity);
        });
    nb::class_<Aligner>(module, "Aligner")
        .def(nb::init<TokenRing&, uint64_t, const Tokens&>(), nb::keep_alive<1, 2>())
        .def("append",
             [](Aligner& self, int token) {
                 const auto best = self.append(token);
                 return best ? std::optional(Pair(best->token, best->probability)) : std::nullopt;
             })
        .def("draft", [](const Aligner& self, const Tokens& lead, int most, float least) {
            std::vector<Pair> draft;
            for (const auto [token, probability] : self.draft(lead, most, least)) {
                draft.emplace_back(token, probability);
            }
            return draft;
        });
}

void make_layout(Layout* layout, int outputs, int inputs, int bits, int group, int block,
                 bool has_offsets, bool has_multipliers, const std::vector<int8_t>& table) {
    Format format{{bits, group, !table.empty()}, block, has_offsets, has_multipliers, {}};
    const bool is_plain = !has_offsets && !has_multipliers && block == group;
    require(std::ranges::count(kCodes, format.codes) && std::has_single_bit(unsigned(block)) &&
                block >= group && (is_plain || !format.codes.is_rotated()),
            "the kernels have no such format");
    require(table.empty() || (table.size() == 16 && !has_offsets && std::ranges::max(table) < 120),
            "the kernels have no such table");
    require(outputs > 0 && inputs > 0 && (format.codes.is_rotated() || inputs % block == 0),
            "a matrix needs rows of whole blocks");
    std::ranges::copy(table, format.table);
    *layout = {format, outputs, inputs};
}

void check_rows(const Layout& layout, size_t bytes, int first_row, const auto& rows) {
    require(bytes == layout.bytes(), "wrong packed size");
    require(0 <= first_row && int(rows.shape(0)) <= layout.outputs - first_row &&
                int(rows.shape(1)) == layout.inputs,
            "the rows are not of this matrix");
}

void quantize(const std::string& isa, const Layout& layout, Array<uint8_t, 1> out, int first_row,
              Array<const float, 2> weights) {
    const Kernels& kernels = kernels_named(isa);
    check_rows(layout, out.size(), first_row, weights);
    require(layout.format.codes.is_rotated(), "floats are quantised only to rotated formats");
    nb::gil_scoped_release released;
    kernels.quantize_weights(weights.data(), first_row, weights.shape(0), layout, out.data());
}

void repack(const std::string& isa, const Layout& layout, Array<uint8_t, 1> out, int first_row,
            Array<const uint8_t, 2> codes, Array<const Half, 3> scales,
            std::optional<Array<const int8_t, 3>> multipliers) {
    const Kernels& kernels = kernels_named(isa);
    const Format& format = layout.format;
    check_rows(layout, out.size(), first_row, codes);
    const size_t terms = codes.size() * format.terms();
    require(!format.codes.is_rotated() && scales.size() == terms / format.block &&
                (multipliers ? multipliers->size() : 0) ==
                    format.has_multipliers * terms / format.codes.group,
            "the scales are not of this format");
    nb::gil_scoped_release released;
    kernels.repack({codes.data(), scales.data(), multipliers ? multipliers->data() : nullptr},
                   first_row, codes.shape(0), layout, out.data());
}

void dequantize(const std::string& isa, const Layout& layout, Array<const uint8_t, 1> bytes,
                int first_row, Array<float, 2> out) {
    const Kernels& kernels = kernels_named(isa);
    check_rows(layout, bytes.size(), first_row, out);
    for (int row = 0; row < int(out.shape(0)); row++) {
        kernels.dequantize({layout, bytes.data()}, first_row + row, matrix(out)[row]);
    }
}

using Blocks = nb::ndarray<nb::ndim<5>, nb::c_contig, nb::device::cpu>;

void copy_kv(const std::string& isa, Blocks keys, Blocks values, const std::vector<int>& blocks,
             size_t first_layer, size_t first_head, int first_token,
             nb::ndarray<nb::ro, nb::ndim<5>, nb::c_contig, nb::device::cpu> portable,
             bool inward) {
    const Kernels& kernels = kernels_named(isa);
    const size_t layers = portable.shape(1), heads = portable.shape(2), tokens = portable.shape(3);
    const size_t items = portable.shape(4), size = portable.itemsize();
    const size_t block_bytes = kBlock * items * size, head_bytes = keys.shape(2) * block_bytes;
    require((size == 2 || size == 4) && portable.shape(0) == 2 &&
                keys.nbytes() == values.nbytes() &&
                keys.nbytes() == keys.shape(0) * keys.shape(1) * head_bytes,
            "the KV has another format");
    require(first_layer + layers <= keys.shape(0) && first_head + heads <= keys.shape(1) &&
                first_token >= 0 && first_token + tokens <= blocks.size() * kBlock,
            "the region lies outside the cache");
    require(inward || uintptr_t(portable.data()) % size == 0, "the buffer is not aligned");
    for (int block : blocks) require(size_t(block) < keys.shape(2), "no such block");

    nb::gil_scoped_release unlocked;
    std::vector<uint8_t> scratch(3 * block_bytes);
    auto* sent = const_cast<uint8_t*>(static_cast<const uint8_t*>(portable.data()));
    for (size_t layer = first_layer; layer < first_layer + layers; layer++) {
        for (size_t head = first_head; head < first_head + heads; head++) {
            const size_t at = (layer * keys.shape(1) + head) * head_bytes;
            kernels.copy_kv(
                {static_cast<uint8_t*>(keys.data()) + at, static_cast<uint8_t*>(values.data()) + at,
                 sent, sent + portable.nbytes() / 2, blocks.data(), first_token,
                 int(first_token + tokens), int(items), int(size), inward, scratch.data()});
            sent += tokens * items * size;
        }
    }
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
    using Numbers = Array<const float, 1>;
    using Packed = Array<const uint8_t, 1>;
    using ExpertIds = Array<int32_t, 2>;
    // A converted array would be a copy, and the program would never see the original.
    auto exact = [](const char* name) { return nb::arg(name).noconvert(); };

    nb::class_<Recording>(module, "Program")
        .def(
            "__init__",
            [](Recording* self, const std::string& isa, Team& team, int rows, int outputs,
               int context, std::vector<int> blocks, int vocabulary) {
                new (self) Recording(kernels_named(isa), team,
                                     {rows, outputs, context, vocabulary, blocks});
            },
            "isa"_a, "team"_a, "rows"_a, "outputs"_a, "context"_a, "blocks"_a, "vocabulary"_a,
            nb::keep_alive<1, 3>())
        .def(
            "embed",
            [](Recording& r, Array<const uint16_t, 2> table, int part, Rows out) {
                r.program.embed(matrix(r.hold(table)), part, r.floats(out));
            },
            exact("table"), "part"_a, exact("out"))
        .def(
            "embed_packed",
            [](Recording& r, const Layout& layout, Packed table, int part, Rows out) {
                r.program.embed(r.weights(layout, table), part, r.floats(out));
            },
            "layout"_a, exact("table"), "part"_a, exact("out"))
        .def(
            "norm",
            [](Recording& r, Rows x, Numbers weight, float epsilon, Rows out) {
                r.program.norm(r.floats(x), r.numbers(weight), epsilon, r.floats(out));
            },
            exact("x"), exact("weight"), "epsilon"_a, exact("out"))
        .def(
            "glu",
            [](Recording& r, Rows gate, Rows up, Rows out, float slope, float cubic, float limit,
               float shift) {
                r.program.glu(r.floats(gate), r.floats(up), {slope, cubic, limit, shift},
                              r.floats(out));
            },
            exact("gate"), exact("up"), exact("out"), "slope"_a, "cubic"_a, "limit"_a, "shift"_a)
        .def(
            "multiply",
            [](Recording& r, Rows x, const Layout& layout, Packed weights, Rows out,
               int first_column, bool add, std::optional<Array<const int32_t, 1>> order,
               int heads) {
                std::span<const int32_t> places;
                if (order) places = {r.hold(*order).data(), order->size()};
                r.program.multiply(r.floats(x), r.weights(layout, weights), places, r.floats(out),
                                   first_column, add, heads);
            },
            exact("x"), "layout"_a, exact("weights"), exact("out"), "first_column"_a = 0,
            "add"_a = false, exact("order") = nb::none(), "heads"_a = 1)
        .def(
            "clear", [](Recording& r, Rows x) { r.program.clear(r.floats(x)); }, exact("x"))
        .def(
            "add", [](Recording& r, Rows x, Rows to) { r.program.add(r.floats(x), r.floats(to)); },
            exact("x"), exact("add_to"))
        .def(
            "add_bias",
            [](Recording& r, Rows x, Numbers bias) {
                r.program.add_bias(r.floats(x), r.numbers(bias));
            },
            exact("x"), exact("bias"))
        .def(
            "scale", [](Recording& r, Rows x, float by) { r.program.scale(r.floats(x), by); },
            exact("x"), "factor"_a)
        .def(
            "sigmoid_gate",
            [](Recording& r, Rows x, Rows gate) {
                r.program.sigmoid_gate(r.floats(x), r.floats(gate));
            },
            exact("x"), exact("gate"))
        .def(
            "softcap", [](Recording& r, Rows x, float cap) { r.program.softcap(r.floats(x), cap); },
            exact("x"), "cap"_a)
        .def(
            "layer_norm",
            [](Recording& r, Rows x, Numbers weight, Numbers bias, float epsilon) {
                r.program.layer_norm(r.floats(x), r.numbers(weight), r.numbers(bias), epsilon);
            },
            exact("x"), exact("weight"), exact("bias"), "epsilon"_a)
        .def(
            "gelu", [](Recording& r, Rows x) { r.program.gelu(r.floats(x)); }, exact("x"))
        .def(
            "norm_heads",
            [](Recording& r, Rows qkv, Array<const float, 2> weights, float epsilon) {
                r.program.norm_heads(r.floats(qkv), matrix(r.hold(weights)), epsilon);
            },
            exact("qkv"), exact("weights"), "epsilon"_a)
        .def(
            "attend",
            [](Recording& r, Rows qkv, std::optional<Array<const float, 2>> rope_cache, int group,
               Cached keys, Cached values, Rows out, int window, float scale, float softcap,
               std::optional<Numbers> sinks, bool is_causal) {
                LayerCache cache = r.cache(values);
                require(keys.nbytes() == values.nbytes(), "wrong cache shape");
                cache.keys = static_cast<uint8_t*>(r.hold(keys).data());
                Heads heads{int(out.shape(1)) / cache.dim, int(values.shape(0))};
                const auto rope = rope_cache ? matrix(r.hold(*rope_cache)) : Matrix<const float>{};
                require(!sinks || sinks->size() == size_t(heads.queries), "wrong sinks shape");
                const Scoring scoring{window, scale, softcap,
                                      sinks ? r.numbers(*sinks).data() : nullptr, is_causal};
                r.program.attend(r.floats(qkv), rope, heads, group, cache, scoring, r.floats(out));
            },
            exact("qkv"), exact("rope_cache").none(), "group"_a, exact("keys"), exact("values"),
            exact("out"), "window"_a, "scale"_a, "softcap"_a, exact("sinks").none(),
            "is_causal"_a = true)
        .def(
            "attend_latent",
            [](Recording& r, Rows queries, Rows latents, Rows absorbed,
               Array<const float, 2> rope_cache, int group, Cached cache, Rows out, Numbers norm,
               float epsilon, bool is_interleaved, float scale) {
                const int rank = std::max<int>(1, norm.size()), heads = int(out.shape(1)) / rank;
                const int query_size = int(queries.shape(1)) / std::max(1, heads);
                const Latent how{r.cache(cache),         heads,   query_size, rank, is_interleaved,
                                 r.numbers(norm).data(), epsilon, scale};
                r.program.attend_latent(r.floats(queries), r.floats(latents), r.floats(absorbed),
                                        matrix(r.hold(rope_cache)), group, how, r.floats(out));
            },
            exact("queries"), exact("latents"), exact("absorbed"), exact("rope_cache"), "group"_a,
            exact("cache"), exact("out"), exact("norm"), "epsilon"_a, "is_interleaved"_a, "scale"_a)
        .def(
            "delta_rule",
            [](Recording& r, Rows inputs, int group, Array<float, 4> cache, Rows out, int key_size,
               Array<const float, 2> conv, Numbers rates, Numbers biases, Numbers norm,
               float epsilon) {
                const int heads = std::max<int>(1, cache.shape(0));
                const DeltaRule rule{heads,
                                     key_size,
                                     int(rates.size()) / heads,
                                     int(norm.size()),
                                     int(conv.shape(0)),
                                     r.hold(conv).data(),
                                     r.numbers(rates).data(),
                                     r.numbers(biases).data(),
                                     r.numbers(norm).data(),
                                     epsilon,
                                     r.hold(cache).data(),
                                     int(cache.shape(1))};
                require(std::min({key_size, rule.group, rule.conv_size}) > 0 &&
                            biases.size() == rates.size() &&
                            int(conv.shape(1)) == rule.channels() &&
                            cache.size() == heads * cache.shape(1) * rule.snapshot_floats(),
                        "wrong delta rule shape");
                r.program.delta_rule(r.floats(inputs), group, rule, r.floats(out));
            },
            exact("inputs"), "group"_a, exact("cache"), exact("out"), "key_size"_a, exact("conv"),
            exact("rates"), exact("biases"), exact("norm"), "epsilon"_a)
        .def(
            "keep_outputs", [](Recording& r, Rows x) { r.program.keep_outputs(r.floats(x)); },
            exact("x"))
        .def(
            "route",
            [](Recording& r, Rows x, ExpertIds topk_ids, Rows topk_weights, Array<int64_t, 1> loads,
               Numbers norm, float epsilon, Array<const float, 2> gate, bool is_sigmoid,
               bool normalises, int groups, int top_groups, Numbers bias, Numbers correction,
               Numbers scales) {
                const Router router{r.numbers(norm),  epsilon,         matrix(r.hold(gate)),
                                    is_sigmoid,       normalises,      groups,
                                    top_groups,       r.numbers(bias), r.numbers(correction),
                                    r.numbers(scales)};
                r.program.route(r.floats(x), router, matrix(r.hold(topk_ids)),
                                r.floats(topk_weights), {r.hold(loads).data(), loads.size()});
            },
            exact("x"), exact("topk_ids"), exact("topk_weights"), exact("loads"), exact("norm"),
            "epsilon"_a, exact("gate"), "is_sigmoid"_a, "normalises"_a, "groups"_a, "top_groups"_a,
            exact("bias"), exact("correction"), exact("scales"))
        .def(
            "begin_expert", [](Recording& r, Rows x) { r.program.begin_expert(r.floats(x)); },
            exact("input"))
        .def(
            "end_expert", [](Recording& r, Rows x) { r.program.end_expert(r.floats(x)); },
            exact("output"))
        .def(
            "mix",
            [](Recording& r, Rows x, ExpertIds topk_ids, Rows topk_weights, Rows add_to) {
                r.program.mix(r.floats(x), matrix(r.hold(topk_ids)), r.floats(topk_weights),
                              r.floats(add_to));
            },
            exact("x"), exact("topk_ids"), exact("topk_weights"), exact("add_to"))
        .def("call",
             [](Recording& r, std::function<void(int)> callback) { r.program.call(callback); })
        .def("end_segment", [](Recording& r) { return r.program.end_segment(); })
        .def("replay",
             [](Recording& r, int segment, int rows) {
                 nb::gil_scoped_release released;
                 r.program.replay(segment, rows);
             })
        .def("run", [](Recording& r, const std::vector<int32_t>& tokens,
                       const std::vector<int32_t>& slices, const std::vector<int32_t>& tables,
                       int first, int end) {
            nb::gil_scoped_release released;
            const std::span described{reinterpret_cast<const Slice*>(slices.data()),
                                      slices.size() * sizeof(int32_t) / sizeof(Slice)};
            return r.program.run(tokens, described, tables, first, end);
        });
}

}  // namespace

NB_MODULE(_cpu, module) {
    module.attr("WEIGHT_FORMAT") = kWeightFormat;
    module.attr("BLOCK") = kBlock;
    module.attr("LARGEST_STATE_HEAD") = kLargestStateHead;
    module.attr("MOST_KV_GROUPS") = kMostKvGroups;

    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (auto kernels = usable_kernels(); *kernels; kernels++)
            names.push_back((*kernels)->name);
        return names;
    });
    module.def("has_planes",
               [](const std::string& isa) { return kernels_named(isa).has_planes(); });

    nb::class_<Layout>(module, "Layout")
        .def("__init__", make_layout, "outputs"_a, "inputs"_a, "bits"_a, "group"_a, "block"_a,
             "has_offsets"_a = false, "has_multipliers"_a = false,
             "table"_a = std::vector<int8_t>())
        .def_ro("outputs", &Layout::outputs)
        .def_ro("inputs", &Layout::inputs)
        .def_prop_ro("bytes", &Layout::bytes);
    module.def("quantize", quantize, "isa"_a, "layout"_a, "out"_a.noconvert(), "first_row"_a,
               "weights"_a);
    module.def("repack", repack, "isa"_a, "layout"_a, "out"_a.noconvert(), "first_row"_a, "codes"_a,
               "scales"_a, "multipliers"_a.none());
    module.def("dequantize", dequantize, "isa"_a, "layout"_a, "weights"_a, "first_row"_a,
               "out"_a.noconvert());

    module.def("copy_kv", copy_kv, "isa"_a, "keys"_a.noconvert(), "values"_a.noconvert(),
               "blocks"_a, "first_layer"_a, "first_head"_a, "first_token"_a,
               "portable"_a.noconvert(), "inward"_a);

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

    bind_suffix_index(module);
    bind_program(module);
}
