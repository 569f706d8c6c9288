#include <algorithm>
#include <charconv>
#include <set>

#include "images.h"

namespace fs = std::filesystem;

namespace {

// Formats that only Python decodes are listed too, so that they are reported and other images keep their ids.
bool is_image(const fs::path& name) {
    static const std::set<std::string> suffixes = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg",
                                                   ".jpg",  ".pgm", ".png", ".ppm",  ".tif",  ".tiff", ".webp"};
    std::string suffix = name.extension().string();
    for (char& letter : suffix) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    return suffixes.count(suffix) && !(name.extension() == ".png" && name.stem().extension() == ".overlay");
}

// Links to folders are followed, unless they lead in a circle.
void add_images(const fs::path& root, const fs::path& folder, std::set<fs::path> above, std::set<fs::path>& images) {
    if (!above.insert(fs::canonical(root / folder)).second) return;
    for (const auto& entry : fs::directory_iterator(root / folder, fs::directory_options::skip_permission_denied)) {
        const fs::path name = entry.path().filename();
        if (name.native()[0] == '.') continue;
        if (entry.is_directory()) {
            add_images(root, folder / name, above, images);
        } else if (is_image(name)) {
            images.insert(folder / name);
        }
    }
}

std::vector<ImageFile> files_at(const fs::path& path) {
    if (!fs::exists(path)) throw deploycc::Error(path.string() + " does not exist. Check the path.");
    if (!fs::is_directory(path)) return {{path.filename().string(), path}};
    std::set<fs::path> inside;
    add_images(path, {}, {}, inside);
    if (inside.empty())
        throw deploycc::Error(path.string() + " holds no images. Give a folder with JPEG or PNG files.");
    std::vector<ImageFile> files;
    for (const auto& relative : inside) files.push_back({relative.string(), path / relative});
    return files;
}

// As Python's pathlib prints it: without "." parts or doubled slashes.
std::string spelled(const fs::path& path) {
    fs::path plain;
    for (const auto& part : path) {
        if (part != ".") plain /= part;
    }
    return plain.string();
}

}  // namespace

std::vector<ImageFile> find_images(const std::vector<fs::path>& paths) {
    std::vector<ImageFile> found, files;
    std::multiset<std::string> uses;
    for (const auto& path : paths) {
        for (const auto& file : files_at(path)) {
            found.push_back(file);
            uses.insert(file.name);
        }
    }
    std::set<std::string> names;
    std::set<std::uint64_t> numbers;
    const auto is_anothers_name = [&](const ImageFile& file) {
        const std::string whole = spelled(file.path);
        return uses.count(file.name) > 1 && whole != file.name && uses.count(whole) == 1;
    };
    const bool whole_paths = std::any_of(found.begin(), found.end(), is_anothers_name);
    for (auto& file : found) {
        if (whole_paths || uses.count(file.name) > 1) file.name = spelled(file.path);
        if (!names.insert(file.name).second) continue;
        const std::string stem = fs::path(file.name).stem().string();
        const auto [end, error] = std::from_chars(stem.data(), stem.data() + stem.size(), file.id);
        if (error == std::errc() && end == stem.data() + stem.size()) numbers.insert(file.id);
        files.push_back(file);
    }
    if (numbers.size() != files.size()) {
        for (std::size_t at = 0; at < files.size(); ++at) files[at].id = at + 1;
    }
    return files;
}
