"""A column that describes a row is no label, so no row is invented for it."""

import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from tests.io.forms import GUESS, filled, gappy, hourly, rewritten, saved

FRAME = hourly(days=5).shift(-50, "h")
TIME = FRAME.index
PARTS = {
    "year": TIME.year,
    "month": TIME.month,
    "day": TIME.day,
    "hour": TIME.hour,
    "Monat": TIME.month,
    "doy": TIME.day_of_year,
    "weekday": TIME.day_name(),
    "mon": TIME.strftime("%b"),
    "end": TIME + pd.Timedelta("1h"),
}


def modes(data):
    return [axis.name for axis in ft.read(data).axes]


@pytest.mark.parametrize(
    "parts", ["year month day", "year month day hour", "month hour", "Monat doy weekday mon end"]
)
def test_a_date_s_own_parts_are_no_labels_and_new_rows_get_them(tmp_path, parts):
    whole = FRAME.assign(**{name: PARTS[name] for name in parts.split()})
    whole.iloc[49:52, :2] = 7.3
    text = whole.drop(TIME[49:52]).to_csv()
    assert rewritten(tmp_path, text, marks=False) == whole.to_csv()


@pytest.mark.parametrize(
    "columns",
    [
        {"dteday": TIME.date, "yr": TIME.year, "mnth": TIME.month, "hr": TIME.hour},
        {"date": TIME.date, **{name: PARTS[name] for name in ("year", "month", "day", "hour")}},
        {"Datum": TIME.strftime("%d.%m.%Y"), "Zeit": TIME.strftime("%H:%M")},
    ],
    ids=lambda columns: "+".join(columns),
)
def test_a_day_and_its_hour_are_one_time(tmp_path, columns):
    whole = pd.DataFrame(columns).assign(level=FRAME["s0"].to_numpy())
    whole.loc[49:51, "level"] = 7.3
    text = whole.drop([49, 50, 51]).to_csv(index=False)
    assert rewritten(tmp_path, text, marks=False) == whole.to_csv(index=False)


def with_repeats(share, kinds, noise=0.0):
    rng = np.random.default_rng(0)
    skies = np.array([f"sky {letter}" for letter in "abcdef"[:kinds]])
    kind = rng.integers(0, kinds, len(FRAME))
    again = (FRAME + noise).assign(sky=skies[(kind + 1) % kinds])[rng.random(len(FRAME)) < share]
    return pd.concat([FRAME.assign(sky=skies[kind]), again]).sort_index(kind="stable")


@pytest.mark.parametrize(("share", "kinds"), [(0.2, 6), (0.05, 2), (0.5, 6)])
def test_a_remark_on_repeated_hours_is_no_label(share, kinds):
    given = with_repeats(share, kinds).drop(TIME[100:104])
    assert len(filled(given)) == len(given) + 4


def test_repeats_that_differ_leave_the_key_in_doubt():
    with pytest.raises(ValueError, match="whether column 'sky' is labels; name the `modes`"):
        ft.read(with_repeats(0.2, 6, noise=1))


def test_series_that_mostly_agree_are_still_series():
    rng = np.random.default_rng(0)
    rain = pd.DataFrame(rng.random((120, 2)) * (rng.random((120, 2)) < 0.03), TIME, ["a", "b"])
    rows = rain.melt(ignore_index=False, var_name="town").reset_index()
    assert modes(rows.sample(frac=0.7, random_state=0)) == ["time", "town"]


@pytest.mark.parametrize("first", [1, 1901, 2001, 20230001])
@pytest.mark.parametrize("name", ["id", "employee"])
def test_integer_ids_are_not_time(tmp_path, name, first):
    numbers = first + np.delete(np.arange(70), [3, 10, 11, 40])
    table = gappy(FRAME[:66]).set_axis(pd.Index(numbers, name=name)).add_suffix("x")
    path = saved(tmp_path, table.to_csv())
    assert ft.read(path).time_modes == []
    assert len(filled(path)) == len(table)


@pytest.mark.parametrize("name", ["Year", "Jahr", "año", ""])
def test_years_are_time_under_their_usual_names(tmp_path, name):
    assert len(filled(saved(tmp_path, f"{name},v\n2001,1.5\n2002,2\n2004,3\n"))) == 4


def visits(subject):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({subject: np.arange(1, 21).repeat(5), "visit": np.tile(range(1, 6), 20)})
    table["soil"] = rng.choice(["clay", "loam", "none"], 20).repeat(5)
    table["area"] = rng.normal(170, 10, 20).round(1).repeat(5)
    return table.assign(crop=rng.normal(50, 8, 100).round(1))


@pytest.mark.parametrize("subject", ["id", "field"])
@pytest.mark.parametrize("column", ["soil", "area"])
@pytest.mark.parametrize("share", [0.3, 1])
def test_what_a_subject_determines_is_carried_to_its_other_rows(tmp_path, subject, column, share):
    whole = visits(subject)
    blank = (whole["visit"] > 1) & (np.random.default_rng(1).random(100) < share)
    given = whole.assign(**{column: whole[column].mask(blank)})
    result = filled(given)
    pd.testing.assert_frame_equal(result[whole.columns], whole)
    assert result[f"{column}_filled"].equals(blank)
    assert rewritten(tmp_path, given.to_csv(index=False), marks=False) == whole.to_csv(index=False)


def test_a_subject_with_no_value_is_filled_by_the_model():
    whole = visits("id")
    given = whole.assign(area=whole["area"].mask((whole["visit"] > 1) | (whole["id"] == 3)))
    assert filled(given)["area"].equals(whole["area"].mask(whole["id"] == 3, GUESS))


def test_an_event_is_not_carried():
    given = visits("id").assign(outcome=lambda x: x["soil"].where(x["visit"] == 5))
    assert filled(given)["outcome"].equals(given["outcome"])


def test_a_date_that_an_id_determines_is_no_part_of_the_key():
    days = np.random.default_rng(0).choice(TIME[:40], len(FRAME))
    people = gappy(FRAME).assign(admitted=days).set_axis(pd.RangeIndex(1, 121, name="id"))
    assert modes(people) == ["id", "variable"]


def test_row_numbers_do_not_make_a_key_of_a_repeated_hour():
    table = FRAME.iloc[[*range(120), 119]].reset_index().assign(No=range(121), x=1.5)
    assert modes(table) == ["time", "variable"]


def test_nothing_is_lost_between_visits_unless_the_modes_are_named():
    rng = np.random.default_rng(0)
    rows = [(k, day) for k in range(30) for day in rng.choice(TIME[:60], 5, replace=False)]
    table = pd.DataFrame(rows, columns=["patient", "date"]).assign(level=rng.random(150))
    assert len(filled(table)) == 150 < len(filled(table, modes=["patient", "date"]))


def test_months_and_days_without_a_year_get_no_31_june():
    days = pd.date_range("1973-05-01", periods=120)
    table = gappy(FRAME).assign(Month=days.month, Day=days.day).reset_index(drop=True)
    assert len(filled(table.drop(40))) == 120


def test_a_year_of_building_does_not_make_series_of_houses():
    rng = np.random.default_rng(0)
    houses = {"id": range(80), "year_built": rng.integers(1950, 2020, 80)}
    houses |= {"rooms": rng.integers(1, 6, 80), "rent": rng.normal(800, 90, 80)}
    assert modes(pd.DataFrame(houses)) == ["id", "variable"]


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_birthday_beside_the_visits_is_no_time(share):
    whole = visits("id").assign(visit=np.tile(TIME[:5], 20), born=TIME[20:40].repeat(5))
    blank = (whole.index % 5 > 0) & (np.random.default_rng(0).random(100) < share)
    given = whole.assign(born=whole["born"].mask(blank))
    assert modes(given) == ["id", "visit"]
    assert filled(given)["born"].equals(whole["born"])


@pytest.mark.parametrize("name", ["remark", "DSTFlag"])
def test_a_remark_on_the_hour_that_the_clocks_repeat_is_no_label(name):
    given = pd.concat([FRAME.assign(**{name: "N"}), (FRAME[50:51] + 1).assign(**{name: "Y"})])
    assert len(filled(given.drop(TIME[9]))) == len(given)


def test_a_first_column_may_be_called_by_a_number_sign(tmp_path):
    text = gappy(FRAME).set_axis(pd.RangeIndex(1, 121, name="#")).to_csv()
    assert len(filled(saved(tmp_path, text))) == 120
