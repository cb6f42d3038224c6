// Takes tensors' pointers, as the kernels of quantised layers do.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/utils/pybind.h>

static at::Tensor over(const void *address, const at::Tensor &like) {
    return at::from_blob(const_cast<void *>(address), like.sizes(), like.options());
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("read", [](const at::Tensor &t) { return over(t.data_ptr(), t).clone(); });
    module.def("read_const", [](const at::Tensor &t) {
        at::Tensor dense = t.detach().contiguous();
        return over(dense.const_data_ptr(), dense).clone();
    });
    module.def("halve", [](const at::Tensor &t) { over(t.data_ptr(), t).mul_(0.5); });
    module.def("add_later", [](const at::Tensor &t, int64_t count) {
        void *address = t.data_ptr();
        std::vector<at::Tensor> made{t.neg()};
        for (int64_t i = 1; i < count; i++) made.push_back(made.back().sin());
        over(address, t).add_(made.back());
    });
    module.def("halve_after", [](const at::Tensor &t, const std::string &name) {
        void *address = t.data_ptr();
        c10::Stack stack{t};
        c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "").callBoxed(stack);
        TORCH_CHECK(address == t.data_ptr(), "it has moved");
        over(address, t).mul_(0.5);
    });
    module.def("keep", [](const at::Tensor &t) { return over(t.data_ptr(), t); });
}
