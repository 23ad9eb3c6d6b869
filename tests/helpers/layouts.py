"""Stand-ins for published data sets. Each writer returns the expected (split, labels) of every image name."""

import zlib

import numpy as np
import pydicom
from pydicom.dataset import FileMetaDataset

from densenet_slim.data import factory
from densenet_slim.data.settings import DataSettings
from tests.helpers.data import encode_image, list_split_names, make_noise, write_file

POOL = "train or validation"


def write_image(path):
    """Writes an image whose pixels depend on the end of its path."""
    return write_file(path, encode_image(make_noise(zlib.crc32("/".join(path.parts[-4:]).encode()))))


def write_lines(path, *lines):
    return write_file(path, "".join(f"{line}\n" for line in lines).encode())


def write_dicom(path, pixels, interpretation="MONOCHROME2", bits=None, syntax=None, **elements):
    dataset = pydicom.Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, interpretation, bits or 8 * pixels.itemsize)
    dataset.update(elements)
    if syntax:
        dataset.compress(syntax)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def read_dataset(directory, options=None, name=None):
    """Maps each stored image name to its split and its class, or to the sorted list of its positive labels."""
    examples, options = {}, options or DataSettings()
    for split in list_split_names(name, str(directory), options):
        dataset = factory.get_dataset(name, split, str(directory), options=options)
        names = np.array(dataset.class_names)
        for filename, label in zip(dataset.list_filenames(), dataset.labels, strict=True):
            labels = sorted(names[label == 1].tolist()) if (dataset.task.name == "multi") else str(names[label])
            examples[filename] = POOL if dataset.split_origin == "carved" else split, labels
    return examples


def write_nih(root):
    header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
    rows, expected = [header + "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],"], {}
    lists = {"train_val_list.txt": [], "test_list.txt": []}
    for index in range(24):
        patient, findings = index // 2, ["No Finding", "Effusion|Mass", "Mass"][index % 3]
        name = f"{patient:08d}_{index % 2:03d}.png"
        path = write_image(root / f"images_{index % 5:03d}/images" / name)
        rows.append(f"{name},{findings},{index % 2},{patient},58,M,PA,2682,2749,0.143,0.143")
        lists["test_list.txt" if patient > 8 else "train_val_list.txt"].append(name)
        expected[str(path.relative_to(root))] = "test" if patient > 8 else POOL, findings.split("|")
    for filename, lines in (lists | {"Data_Entry_2017.csv": rows, "BBox_List_2017.csv": ["Image Index,x"]}).items():
        write_lines(root / filename, *lines)
    return expected


def write_chexpert(root):
    expected = {}
    for name, split, patients in (("train", "train", range(6)), ("valid", "validation", range(6, 8))):
        rows = ["Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Fracture"]
        for patient, study in np.ndindex(len(patients), 2):
            path = f"{name}/patient{patients[patient]:05d}/study{study + 1}/view1_frontal.jpg"
            write_image(root / path)
            cells = [["1.0,,", ",1.0,-1.0"], ["1.0,0.0,0.0", "0.0,1.0,0.0"]][name == "valid"][study]
            rows.append(f"{root.name}/{path},Female,68,Frontal,AP,{cells}")
            expected[path] = split, [["No Finding"], ["Edema"]][study]
        write_lines(root / f"{name}.csv", *rows)
    return expected


def write_isic(root):
    rows, expected = ["image,MEL,NV,BCC,UNK"], {}
    for index in range(12):
        path = write_image(root / f"ISIC_2019_Training_Input/ISIC_{index:07d}.jpg")
        rows.append(",".join([path.stem, *(f"{index % 3 == column:.1f}" for column in range(4))]))
        expected[str(path.relative_to(root))] = POOL, ["MEL", "NV", "BCC"][index % 3]
    write_lines(root / "ISIC_2019_Training_GroundTruth.csv", *rows)
    metadata = (
        f"ISIC_{index:07d},55,anterior torso,{f'HAM_{index % 3}' if index < 6 else ''},male" for index in range(12)
    )
    write_lines(
        root / "ISIC_2019_Training_Metadata.csv", "image,age_approx,anatom_site_general,lesion_id,sex", *metadata
    )
    return expected


def write_ham10000(root):
    rows, expected = ["lesion_id,image_id,dx,dx_type,age,sex,localization"], {}
    for index in range(16):
        path = write_image(root / f"HAM10000_images_part_{index % 2 + 1}/ISIC_{index:07d}.jpg")
        diagnosis = ["nv", "mel"][index // 8]
        rows.append(f"HAM_{index // 2:07d},{path.stem},{diagnosis},histo,80.0,male,scalp")
        expected[str(path.relative_to(root))] = POOL, diagnosis
    write_lines(root / "HAM10000_metadata.csv", *rows)
    return expected


def write_rsna(root):
    rows, expected = ["patientId,x,y,width,height,Target"], {}
    for index in range(8):
        patient = f"0004cfab-14fd-4e49-80ba-{index:012x}"
        write_dicom(root / f"stage_2_train_images/{patient}.dcm", make_noise(index, (8, 8)), PatientID=patient)
        boxes = ["264.0,152.0,213.0,379.0,1", "562.0,152.0,256.0,453.0,1"] if index % 2 else [",,,,0"]
        rows += [f"{patient},{box}" for box in boxes]
        expected[f"stage_2_train_images/{patient}.dcm"] = POOL, str(index % 2)
    write_lines(root / "stage_2_train_labels.csv", *rows)
    return expected


def write_medmnist(path):
    """The label of an image is also its first sample, since records of arrays have no name."""
    arrays = {}
    for seed, split in enumerate(("train", "val", "test")):
        arrays[f"{split}_images"] = make_noise(seed, (6, 28, 28, 3))
        arrays[f"{split}_labels"] = np.arange(6, dtype=np.uint8)[:, None] % 3
        arrays[f"{split}_images"][:, 0, 0, :1] = arrays[f"{split}_labels"]
    np.savez_compressed(path, **arrays)


def write_tiny_imagenet(root):
    class_names, rows, expected = ["n01443537", "n01629819", "n03444034"], [], {}
    for index in range(6):
        name = class_names[index % 3]
        expected[f"train/{name}/images/{name}_{index}.JPEG"] = "train", name
        expected[f"val/images/val_{index}.JPEG"] = "validation", class_names[-index % 3]
        rows.append(f"val_{index}.JPEG\t{class_names[-index % 3]}\t0\t32\t44\t62")
        write_lines(root / f"train/{name}/{name}_boxes.txt", f"{name}_{index}.JPEG\t0\t10\t63\t58")
    for path in [*expected, "test/images/test_0.JPEG"]:
        write_image(root / path)
    write_lines(root / "val/val_annotations.txt", *rows)
    write_lines(root / "wnids.txt", *class_names)
    write_lines(root / "words.txt", *(f"{name}\tgoldfish, Carassius auratus" for name in class_names))
    return expected


def write_roboflow(root):
    expected = {}
    for name, split, class_count in (("train", "train", 3), ("valid", "validation", 3), ("test", "test", 2)):
        class_names = ["Tahap Awal", "Pertengahan", "Telur Mati"][:class_count]
        rows = [", ".join(["filename", *class_names])]
        for index in range(4):
            path = write_image(root / name / f"{index}_jpg.rf.2b105e0a.jpg")
            rows.append(", ".join([path.name, *(str(int(index % class_count == k)) for k in range(class_count))]))
            expected[f"{name}/{path.name}"] = split, class_names[index % class_count]
        write_lines(root / name / "_classes.csv", *rows)
    write_lines(root / "README.roboflow.txt", "Waste, version 1", "This dataset was exported, with 12 images.")
    return expected


def write_kaggle(root):
    names = [f"{index:x}00c1434d8d7" for index in range(12)]
    for index, name in enumerate(names):
        write_image(root / ("train_images" if index < 9 else "test_images") / f"{name}.png")
    write_lines(root / "train.csv", "id_code,diagnosis", *(f"{name},{k % 3}" for k, name in enumerate(names[:9])))
    write_lines(root / "test.csv", "id_code", *names[9:])
    write_lines(root / "sample_submission.csv", "id_code,diagnosis", *(f"{name},0" for name in names[9:]))
    return {f"train_images/{name}.png": (POOL, str(index % 3)) for index, name in enumerate(names[:9])}
