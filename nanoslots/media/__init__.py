"""Photos, videos and folders as people have them, read as upright 8-bit RGB frames."""

from nanoslots.media.files import PHOTOS, VERSION, clip_names, files_in, find, frame_rate, frames, is_photo, listing
from nanoslots.media.files import MASK_FOLDERS, photos_in, pictures_in, read_text, timed_frames
from nanoslots.media.images import MAX_PIXELS, as_frames, opened, orientation, read_photo, resized, upright_size
