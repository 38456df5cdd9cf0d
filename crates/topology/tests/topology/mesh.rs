use dist_topology::Mesh;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::seeded;

#[test]
fn text_is_read_as_people_type_it_or_refused_with_the_cause() {
    assert_eq!(" dp = 2, tp=4,\n".parse::<Mesh>().unwrap().to_string(), "dp=2,tp=4");
    for (text, cause) in [
        ("", "at least one axis"),
        ("dp", "NAME=SIZE"),
        ("dp=-1", "NAME=SIZE"),
        ("=2", "needs a name"),
        ("dp=2,dp=2", "earlier axis"),
        ("dp=0", "at least 1"),
        ("dp=65536,tp=4294967295", "limit"),
    ] {
        let error = text.parse::<Mesh>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_unknown_axis_or_rank_is_named() {
    let mesh = Mesh::new([("dp", 3), ("tp", 1)]).unwrap();
    assert_eq!(
        mesh.group(0, &["pp"]).unwrap_err().to_string(),
        "the mesh dp=3,tp=1 has no axis \"pp\""
    );
    assert!(mesh.coordinates(3).unwrap_err().to_string().contains("rank 3"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_group_is_the_ranks_that_agree_on_the_other_axes(axes in vec((1..4usize, any::<bool>()), 1..5)) {
        let names = ["a", "b", "c", "d"];
        let mesh = Mesh::new(names.into_iter().zip(axes.iter().map(|(size, _)| *size))).unwrap();
        prop_assert_eq!(&mesh.to_string().parse::<Mesh>().unwrap(), &mesh);
        let along: Vec<_> = (0..axes.len()).rev().filter(|&axis| axes[axis].1).map(|axis| names[axis]).collect();

        // Counting like an odometer gives each rank's coordinates.
        let mut grid = vec![Vec::new()];
        for &(size, _) in &axes {
            grid = grid.iter().flat_map(|outer| (0..size).map(move |at| [&outer[..], &[at]].concat())).collect();
        }
        let mut expected = Vec::new();
        for (rank, own) in grid.iter().enumerate() {
            let agrees = |other: &usize| (0..axes.len()).all(|axis| axes[axis].1 || grid[*other][axis] == own[axis]);
            expected.push((0..grid.len()).filter(agrees).collect::<Vec<_>>());
            prop_assert_eq!(&mesh.coordinates(rank).unwrap(), own);
            prop_assert_eq!(&mesh.group(rank, &along).unwrap(), &expected[rank]);
        }
        expected.sort();
        expected.dedup();
        prop_assert_eq!(mesh.groups(&along).unwrap().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn whatever_parses_prints_as_the_same_mesh(text in "([a-cé ]{0,2}=?[0-9]{0,9},?){0,4}") {
        if let Ok(mesh) = text.parse::<Mesh>() {
            prop_assert_eq!(mesh.to_string().parse(), Ok(mesh));
        }
    }
}
