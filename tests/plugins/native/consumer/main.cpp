// The program in docs/cpp.md.
#include <deploycc/deploycc.h>

#include <iostream>

int main() try {
    const int width = 640, height = 480;
    const std::vector<std::uint8_t> rgb(3 * width * height, 128);

    deploycc::Model model("bundle");
    deploycc::Context context(model);
    for (const deploycc::Detection& found : context.detect({rgb.data(), width, height})) {
        std::cout << model.classes()[found.label] << " " << found.score << " at " << found.x1 << ", " << found.y1
                  << (found.mask.contains(width / 2, height / 2) ? ", over the centre\n" : "\n");
    }
} catch (const deploycc::Error& error) {
    std::cout << error.what() << "\n";
}
